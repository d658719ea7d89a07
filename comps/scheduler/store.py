"""Where the epoch, the members and the plan are kept. No token ever waits on it."""

import asyncio
import json
import logging
from dataclasses import dataclass, field
from typing import Any, Protocol
from urllib.parse import urlsplit

from redis import RedisError
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from ..common.errors import VlmeshError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
TIMEOUT_S = 2.0
REFRESH_S = 5.0


@dataclass(frozen=True)
class Snapshot:
    epoch: int = 0
    members: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By incarnation."""

    plan: dict[str, Any] | None = None


class StoreUnavailableError(Exception):
    """The store did not answer; it may later."""


class Store(Protocol):
    name: str
    """Safe to show: it holds no password."""

    async def load(self) -> Snapshot: ...

    async def save(self, snapshot: Snapshot) -> None:
        """Replaces all that is stored, unless that has a higher epoch."""


class MemoryStore:
    name = "memory"

    def __init__(self) -> None:
        self._snapshot = Snapshot()

    async def load(self) -> Snapshot:
        return self._snapshot

    async def save(self, snapshot: Snapshot) -> None:
        if snapshot.epoch >= self._snapshot.epoch:
            self._snapshot = snapshot


class RedisStore:
    """One hash per mesh, with the fields `version`, `epoch`, `members` and `plan`; the last two are JSON."""

    _SAVE = """
    if tonumber(redis.call('HGET', KEYS[1], 'epoch') or '0') <= tonumber(ARGV[2]) then
        redis.call('HSET', KEYS[1], 'version', ARGV[1], 'epoch', ARGV[2], 'members', ARGV[3], 'plan', ARGV[4])
    end
    """

    def __init__(self, url: str, mesh_name: str) -> None:
        try:
            parts = urlsplit(url)
            self._redis: Any = Redis.from_url(
                url,
                decode_responses=True,
                socket_timeout=TIMEOUT_S,
                socket_connect_timeout=TIMEOUT_S,
                retry=Retry(NoBackoff(), 1),
            )
        except ValueError:
            raise VlmeshError("--redis-url is not a valid URL") from None
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._key = f"vlmesh:{mesh_name}:state"

    async def load(self) -> Snapshot:
        try:
            fields = await self._redis.hgetall(self._key)
        except (RedisError, OSError) as error:
            raise StoreUnavailableError(str(error)) from None
        if not fields:
            return Snapshot()
        if fields.get("version") != str(FORMAT_VERSION):
            raise VlmeshError(
                f"{self._key} in {self.name} has format {fields.get('version')}, and this release reads "
                f"{FORMAT_VERSION}; upgrade, or choose another --mesh-name"
            )
        return Snapshot(int(fields["epoch"]), json.loads(fields["members"]), json.loads(fields["plan"]))

    async def save(self, snapshot: Snapshot) -> None:
        values = (FORMAT_VERSION, snapshot.epoch, json.dumps(snapshot.members), json.dumps(snapshot.plan))
        try:
            await self._redis.eval(self._SAVE, 1, self._key, *values)
        except (RedisError, OSError) as error:
            raise StoreUnavailableError(str(error)) from None


class StoreWriter:
    """Saves the newest snapshot in the background, and again now and then in case the store was emptied."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._snapshot: Snapshot | None = None
        self._changed = asyncio.Event()

    def put(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._changed.set()

    async def run(self) -> None:
        reachable = True
        while True:
            timer = asyncio.get_running_loop().call_later(REFRESH_S, self._changed.set)
            await self._changed.wait()
            timer.cancel()
            self._changed.clear()
            if self._snapshot is None:
                continue
            try:
                await self._store.save(self._snapshot)
                if not reachable:
                    log.info("%s is back", self._store.name)
                reachable = True
            except StoreUnavailableError as error:
                if reachable:
                    log.warning("cannot write to %s; serving goes on: %s", self._store.name, error)
                reachable = False
