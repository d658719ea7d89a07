"""The shared model cache and the hub's token, in containers."""

from support.compose import FLOAT32, MODEL_SERVICES, for_services, poll
from support.mesh import token_ids
from support.pictures import noise, user

CHAT = [user(noise(96, 64), "what is in this picture")]
ANY_USER = for_services(("gateway", *MODEL_SERVICES), user="54321:54321")
PATIENT = for_services(environment={"HF_HUB_DOWNLOAD_TIMEOUT": "600"})  # so that only the kill ends a download


def probe(container, *arguments):
    return container.exec_run(["vlmesh-probe", *arguments]).exit_code == 0


def cached_files(container):
    return container.exec_run(["find", "/cache", "-not", "-type", "d"]).output.decode().split()


def test_a_slow_first_download_that_is_killed_and_then_an_offline_start(new_project, hub, tiny_vlm, vlm_reference):
    hub.add("org/gated", tiny_vlm, gated=True)
    hub.stall()
    with new_project(FLOAT32, ANY_USER, PATIENT, MODEL="org/gated", HF_TOKEN=f"{hub.token}\n") as project:
        project.up()
        poll(lambda: hub.stalled.is_set() and len(project.stages()) == 2, "loading")
        loading = project.containers("gateway", "vision-encoder", "llm-stage")
        poll(lambda: all(probe(container, "live") for container in loading), "all to have imported their libraries")
        assert [probe(container) for container in loading] == [False] * 4
        assert not [name for name in cached_files(loading[1]) if name.endswith(".safetensors")]

        address = next(r.client for r in hub.requests if r.method == "GET" and r.path.endswith(".safetensors"))
        downloader = project.container_of({"address": f"{address}:0"})
        downloader.kill()
        hub.resume()
        downloader.start()
        assert token_ids(project.wait_until_whole(6).chat(CHAT)) == vlm_reference.chat(CHAT)
        assert hub.downloads("org/gated").count("model.safetensors") == 2
        assert hub.downloads("org/gated").count("config.json") == 1
        assert not [name for name in cached_files(downloader) if name.endswith(".incomplete")]
        assert {request.authorization for request in hub.requests} == {f"Bearer {hub.token}"}
        assert hub.token not in project.logs()

        project.compose("down", "--timeout", 0)
        hub.requests.clear()
        project.variables |= {"HF_HUB_OFFLINE": "1", "HF_TOKEN": ""}
        project.overrides = [FLOAT32, for_services(volumes=["cache:/cache:ro"])]  # and as another user than before
        assert token_ids(project.up().wait_until_whole(6).chat(CHAT)) == vlm_reference.chat(CHAT)
        assert not hub.requests


def test_a_refused_token_is_one_line(engine, images, hub, tiny_vlm):
    hub.add("org/closed", tiny_vlm, gated=True)
    variables = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_wrongSecret", "LLM_MODEL_ID": "org/closed"}
    mounts = {"/cache": "mode=1777", "/tmp": ""}
    container = engine.containers.run(images["tokenizer"], detach=True, environment=variables, tmpfs=mounts)
    try:
        assert container.wait()["StatusCode"] == 1
        (line,) = container.logs().decode().splitlines()
    finally:
        container.remove(force=True)
    assert line.startswith("vlmesh: error: org/closed is gated, and the hub refused HF_TOKEN")
    assert "Secret" not in line
