import asyncio

import pytest
import redis

from vlmesh.common.errors import VlmeshError
from vlmesh.scheduler.store import Lease, MemoryStore, RedisStore, Snapshot, StoreUnavailableError


@pytest.mark.parametrize("kind", ["memory", "redis"])
def test_a_store_keeps_the_snapshot_with_the_highest_epoch(kind, redis_server):
    async def check():
        store = MemoryStore() if kind == "memory" else RedisStore(redis_server[0], "default")
        assert await store.load() == Snapshot()
        newer = Snapshot(10, {"f00d": {"role": "llm-stage"}}, {"stages": [{"layers": [0, 4]}]})
        await store.save(newer)
        await store.save(Snapshot(9))
        assert await store.load() == newer
        await store.save(Snapshot(10))
        assert await store.load() == Snapshot(10)

    asyncio.run(check())


def test_format_1_opens_and_an_unknown_one_is_refused(redis_server):
    fields = {"version": 1, "epoch": 3, "members": '{"a": {"pid": 5}}', "plan": "null"}
    with redis.Redis.from_url(redis_server[0]) as client:
        client.hset("vlmesh:old:state", mapping=fields)
        client.hset("vlmesh:new:state", mapping=fields | {"version": 2})
    assert asyncio.run(RedisStore(redis_server[0], "old").load()) == Snapshot(3, {"a": {"pid": 5}})
    with pytest.raises(VlmeshError, match="format 2"):
        asyncio.run(RedisStore(redis_server[0], "new").load())


def test_a_lost_redis_is_an_error_of_its_own_that_hides_the_password(redis_server):
    url, process = redis_server
    process.kill()
    process.wait()
    store = RedisStore(url.replace("//", "//user:secret@"), "default")
    with pytest.raises(StoreUnavailableError) as caught:
        asyncio.run(store.save(Snapshot(1)))
    assert "secret" not in f"{store.name} {caught.value}"


@pytest.mark.parametrize("kind", ["memory", "redis"])
def test_the_lease_has_one_holder_and_fences_the_others_writes(kind, redis_server):
    async def check():
        store = MemoryStore() if kind == "memory" else RedisStore(redis_server[0], "default")
        assert await store.claim("b", 60, 0, may_start_afresh=False) == Lease("", 0)
        assert await store.claim("a", 60, 6) == Lease("a", 7) == await store.claim("b", 60, 50)
        await store.release("b")
        await store.save(Snapshot(99, {"from": {"whom": "b"}}), "b")
        assert await store.load() == Snapshot(7)
        assert await store.claim("a", 0.01, 0) == Lease("a", 7)
        await asyncio.sleep(0.05)
        assert await store.claim("b", 60, 0, may_start_afresh=False) == Lease("b", 8)
        await store.release("b")
        assert await store.claim("a", 60, 0) == Lease("a", 9)

    asyncio.run(check())
