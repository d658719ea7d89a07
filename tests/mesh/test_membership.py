import json

import redis

from support.cluster import Cluster
from support.mesh import OpenRequest, token_ids, wait_for


def test_a_lost_stage_is_named_and_its_replacement_gets_a_new_epoch(tiny_text, text_reference, redis_server):
    url, redis_process = redis_server
    with redis.Redis.from_url(url) as store, Cluster(tiny_text, ["openvino"] * 2, images=False) as cluster:
        store.hset("vlmesh:default:state", mapping={"version": 1, "epoch": 40, "members": "{}", "plan": "null"})
        api = cluster.schedule(2, f"--redis-url {url}")

        def stored(field):
            return json.loads(store.hget("vlmesh:default:state", field))

        wait_for(lambda: [m["state"] for m in stored("members").values()] == ["serving"] * 5, "the stored members")
        stages = api.members("llm-stage")
        assert stored("epoch") == api.describe()["epoch"] == 41
        assert stored("plan")["stages"] == [{"incarnation": s["incarnation"], "layers": s["layers"]} for s in stages]

        redis_process.kill()
        request = OpenRequest(api, [{"role": "user", "content": "go"}], max_tokens=8000)
        next(request.tokens())
        cluster.stages[1].popen.kill()
        assert "stage 1" in list(request.events())[-1]["error"]["message"]
        wait_for(lambda: "1 of 2 stages" in api.http.get("/health").text, "health to name the gap")
        assert api.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503

        cluster.stop(cluster.stages[1])
        cluster.start("llm-stage", tiny_text)
        cluster.wait_until_ready()
        assert api.describe()["epoch"] > 41
        assert token_ids(api.complete([50, 60])) == text_reference.complete([50, 60])
