"""The Helm chart's lint and rendering. Its pods' environments are read by the services' own settings classes."""

import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import yaml
from redis.connection import parse_url

from support.chart import CHART, EVERYTHING, EXAMPLES, HOOKS, Rendered, run_helm
from support.internvl import real_config
from support.paths import ROOT
from support.tools import find_tool
from vlmesh import __version__
from vlmesh.cli.commands import stage_with_encoder
from vlmesh.cli.commands.plan import make_report
from vlmesh.cli.flags import variable
from vlmesh.cli.local import placement
from vlmesh.cli.services import SERVICES
from vlmesh.cli.settings import PairSettings, PlanSettings
from vlmesh.common import devices
from vlmesh.llm_stage.backend_info import BACKENDS
from vlmesh.llm_stage.capacity import set_up
from vlmesh.llm_stage.precision import WIDTHS
from vlmesh.llm_stage.settings import StageSettings
from vlmesh.models import open_model
from vlmesh.planning.planner import plan_layers

SETTINGS = {name: kind for name, (kind, _) in SERVICES.items()}
SETTINGS["stage-with-encoder"] = PairSettings
SECTIONS = {"gateway": "gateway", "tokenizer": "tokenizer", "scheduler": "scheduler"}
SECTIONS |= {"encoder": "vision-encoder", "stage": "llm-stage"}


@pytest.fixture(scope="module")
def helm():
    return find_tool("helm")


@pytest.fixture(scope="module")
def default(helm):
    return Rendered(helm)


@pytest.fixture(scope="module")
def everything(helm):
    return Rendered(helm, EVERYTHING)


@pytest.fixture(scope="module")
def shared(helm):
    return Rendered(helm, {"global": {"monitoring": True}}, "internvl2-26b.yaml")


def settings(chart, component, **options):
    with mock.patch.dict(os.environ, chart.environment(component, **options), clear=True):
        return SETTINGS[component]()


def gpus(chart, component):
    return chart.container(component).get("resources", {}).get("limits", {}).get("nvidia.com/gpu", 0)


def test_helm_lint_passes_with_defaults_examples_and_all_options(helm):
    for files, values in [([], {}), ([], EVERYTHING), *((["--values", path], {}) for path in EXAMPLES.iterdir())]:
        result = run_helm(helm, "lint", "--strict", CHART, *files, values=values)
        assert result.returncode == 0, result.stdout + result.stderr


def test_adapters_reach_every_kind_of_stage_and_may_not_have_the_models_name(helm):
    adapters = {"name": "org/$(HOME)", "sql": "/adapters/my sql"}
    chart = Rendered(helm, {"loraModules": adapters}, "internvl2-26b.yaml")
    assert [settings(chart, name).lora_modules for name in ("llm-stage", "stage-with-encoder")] == [adapters] * 2
    clash = {"loraModules": adapters, "gateway": {"settings": {"served-model-name": "sql"}}}
    assert "sql is the model's own name" in run_helm(helm, "template", CHART, values=clash).stderr


def test_the_pods_settings_make_one_mesh(default, everything, shared):
    for chart in (default, everything, shared):
        services = {name: settings(chart, name) for name in chart.pods.keys() & SETTINGS.keys()}
        assert len({service.mesh_token for service in services.values()} - {None}) == 1
        (headless,) = [s for s in chart.all("Service") if s["metadata"]["name"].endswith("-scheduler")]
        assert (headless["spec"]["clusterIP"], headless["spec"]["publishNotReadyAddresses"]) == ("None", True)
        assert chart.selected({"matchLabels": headless["spec"]["selector"]}) == {"scheduler"}
        for name, service in services.items():
            assert (service.host, service.advertise_host) == ("0.0.0.0", "10.0.0.7")
            ports = {value for field, value in service if field.endswith("port")}
            assert ports == {port["containerPort"] for port in chart.container(name)["ports"]}
            assert chart.pods[name]["spec"]["terminationGracePeriodSeconds"] > service.drain_timeout + 5
            assert chart.pods[name]["spec"]["enableServiceLinks"] is False
            if name != "scheduler":
                assert service.scheduler == f"{headless['metadata']['name']}:{services['scheduler'].port}"
        password = chart.environment("redis")["REDIS_PASSWORD"]
        assert services["scheduler"].redis_url == f"redis://:{password}@vlmesh-redis:6379"


def test_the_chart_names_only_flags_and_images_that_exist(default, everything, shared):
    for chart in (default, everything, shared):
        for name in chart.pods.keys() & SETTINGS.keys():
            given = {key for key in chart.environment(name) if key.startswith("VLMESH_")}
            assert given <= set(map(variable, SETTINGS[name].model_fields)), name
    assert default.container("gateway")["image"] == f"localhost/vlmesh-gateway:{__version__}"


def test_settings_arrive_as_they_were_written(helm):
    template = 'a "$(HOME)" $$5\n{{ messages }}: é <b>'
    values = {
        "settings": {"dtype": "float32", "log-level": "debug"},
        "gateway": {"settings": {"max-media-size": 0, "log-level": "error"}},
        "tokenizer": {"settings": {"chat-template": template}},
        "encoder": {"settings": {"max-image-pixels": 50_000_000}},
        "scheduler": {"settings": {"enable-prefix-caching": False, "failure-timeout": 2.5}},
        "timeouts": {"drain": 0},
    }
    chart = Rendered(helm, values)
    gateway, scheduler, encoder = (settings(chart, name) for name in ("gateway", "scheduler", "vision-encoder"))
    assert (gateway.max_media_size, gateway.log_level, gateway.drain_timeout) == (0, "error", 0)
    assert (scheduler.enable_prefix_caching, scheduler.failure_timeout, scheduler.log_level) == (False, 2.5, "debug")
    assert (encoder.max_image_pixels, encoder.dtype) == (50_000_000, "float32")
    assert settings(chart, "tokenizer").chat_template == template


def test_no_probe_limits_a_download_and_a_gateway_that_is_cut_off_soon_leaves_its_service(default):
    for name in SERVICES:
        start, live, ready = (default.container(name)[f"{kind}Probe"] for kind in ("startup", "liveness", "readiness"))
        health = "/health?recovering=ok" if name == "gateway" else "/health"
        assert [probe["httpGet"]["path"] for probe in (start, live, ready)] == ["/live", "/live", health]
        assert start["periodSeconds"] * start["failureThreshold"] == 600
    ready = default.container("gateway")["readinessProbe"]
    failover_s = 2 * settings(default, "scheduler").failure_timeout
    assert failover_s < ready["periodSeconds"] * ready["failureThreshold"] <= 30


def test_pods_without_gpus_surge_and_those_with_gpus_restart_in_place(helm, everything, shared):
    def surges(chart):
        updates = {name: spec["strategy"].get("rollingUpdate") for name, spec in chart.deployments.items()}
        assert all(sorted(update.values()) == [0, 1] for update in updates.values() if update)
        return {name for name, update in updates.items() if update and update["maxSurge"]}

    light = {"gateway", "tokenizer", "scheduler"}
    assert surges(everything) == light | {"llm-stage"}
    assert surges(shared) == light
    assert surges(Rendered(helm, {"stage": {"gpu": True, "surge": True}, "encoder": {"surge": False}})) == light | {
        "llm-stage"
    }


def test_a_new_image_changes_one_deployment_and_a_new_model_makes_a_new_mesh(helm, default):
    swapped = Rendered(helm, {"tokenizer": {"image": "example.com/mine:2"}})
    assert [name for name in default.pods if default.pods[name] != swapped.pods[name]] == ["tokenizer"]
    for values in ({"model": "other/model"}, {"revision": "abc"}, {"existingSecrets": {"tls": {"name": "new"}}}):
        other = Rendered(helm, values)
        assert settings(other, "scheduler").mesh_name != settings(default, "scheduler").mesh_name
        (headless,) = [s for s in other.all("Service") if s["metadata"]["name"].endswith("-scheduler")]
        assert not default.selected({"matchLabels": headless["spec"]["selector"]})


def test_secrets_reach_only_those_who_need_them(everything):
    assert "hf_secret" not in everything.text and "key-of-the-api" not in everything.text
    holders = {
        value: {name for name in everything.pods if value in everything.environment(name).values()}
        for value in ("hf_secret", "key-of-the-api", "http://proxy:3128")
    }
    downloaders = SERVICES.keys() - {"gateway"}
    assert holders == {
        "hf_secret": downloaders,
        "key-of-the-api": {"gateway", *HOOKS},
        "http://proxy:3128": downloaders,
    }
    assert all(pod["spec"]["imagePullSecrets"] == [{"name": "registry-login"}] for pod in everything.pods.values())


def test_existing_secrets_and_an_external_redis_leave_the_chart_none_of_its_own(helm):
    existing = {name: {"name": "ours"} for name in ("hfToken", "meshToken", "redisUrl", "tls")}
    existing["apiKey"] = {"name": "ours", "key": "door"}
    chart = Rendered(helm, {"existingSecrets": existing, "redis": {"bundled": False}})
    assert not chart.all("Secret") and "redis" not in chart.pods
    secrets = {"ours": {"HF_TOKEN": "h", "door": "k", "mesh-token": "m", "redis-url": "rediss://r:1"}}
    scheduler = settings(chart, "scheduler", secrets=secrets)
    assert (scheduler.mesh_token, scheduler.redis_url) == ("m", "rediss://r:1")
    assert settings(chart, "gateway", secrets=secrets).api_key == "k"


@pytest.mark.parametrize("password", ["plain", "a/b?c#d@e%41f [g]:$(HOME)"])
def test_the_scheduler_logs_in_to_the_bundled_redis_with_any_password_of_the_operators(helm, password):
    chart = Rendered(helm, {"existingSecrets": {"redisPassword": {"name": "ours"}}})
    secrets = {"ours": {"redis-password": password}}
    given = chart.environment("scheduler", secrets=secrets)
    assert "command" not in chart.container("scheduler")  # so the image's entry point exports what this prints
    script = [sys.executable, "-P", ROOT / "deploy/image/bin/vlmesh-credentials"]
    printed = subprocess.run(script, env=os.environ | given, capture_output=True, text=True, check=True).stdout
    with mock.patch.dict(os.environ, given | dict(word.split("=", 1) for word in printed.split()), clear=True):
        url = SETTINGS["scheduler"]().redis_url
    assert parse_url(url) == {"host": "vlmesh-redis", "port": 6379, "password": password}
    assert chart.environment("redis", secrets=secrets)["REDIS_PASSWORD"] == password


INGRESS = {"ingress": {"enabled": True, "host": "vlm.example.com"}}


def notes(helm, values):
    result = run_helm(helm, "install", "vlmesh", CHART, "--dry-run=client", values=values)
    return result.stdout.partition("NOTES:")[2]


@pytest.mark.parametrize(
    "values",
    [
        INGRESS,
        INGRESS | {"apiKey": "\n"},
        {"httpRoute": EVERYTHING["httpRoute"]},
        {"service": {"type": "NodePort"}},
        {"service": {"type": "LoadBalancer"}},
        {"service": {"annotations": {"tailscale.com/expose": "true"}}},
        {"gateway": {"settings": {"allow-anonymous": False}}},
    ],
)
def test_a_published_gateway_gets_a_key_that_helm_test_and_the_operator_find(helm, values):
    chart = Rendered(helm, values)
    gateway = settings(chart, "gateway")
    assert len(gateway.api_key or "") == 48 and not gateway.allow_anonymous
    assert chart.environment("test")["VLMESH_API_KEY"] == gateway.api_key
    assert "get secret vlmesh --output 'jsonpath={.data.api-key}'" in notes(helm, values)


def test_gateways_roll_with_the_key_and_those_without_one_are_never_published(helm, default):
    drawn = Rendered(helm, INGRESS)
    same, other = (Rendered(helm, INGRESS | {"apiKey": key}) for key in (settings(drawn, "gateway").api_key, "other"))
    assert drawn.pods == same.pods
    for chart in (default, other):
        assert [name for name in drawn.pods if drawn.pods[name] != chart.pods[name] and name not in HOOKS] == [
            "gateway"
        ]
    for chart in (drawn, other):
        (service,) = [s for s in chart.all("Service") if s["metadata"]["name"] == "vlmesh"]
        selector = {"matchLabels": service["spec"]["selector"]}
        assert (chart.selected(selector), default.selected(selector)) == ({"gateway"}, set())


def test_a_gateway_has_no_key_within_the_cluster_or_when_told_so_and_knows_its_names(helm, default):
    names = {"vlmesh", "vlmesh.default", "vlmesh.default.svc"}
    inner = settings(default, "gateway")
    assert (inner.api_key, inner.allow_anonymous) == (None, True)
    assert inner.allowed_host_names == names | {"vlmesh.default.svc.cluster.local"}
    values = INGRESS | {"allowAnonymous": True, "clusterDomain": "k8s.corp"}
    values["gateway"] = {"settings": {"allowed-hosts": "proxy.corp,*.example.org"}}
    outer = settings(Rendered(helm, values), "gateway")
    assert (outer.api_key, outer.allow_anonymous) == (None, True)
    more = {"vlmesh.default.svc.k8s.corp", "vlm.example.com", "proxy.corp", "*.example.org"}
    assert outer.allowed_host_names == names | more
    assert "asks for no key" in notes(helm, values)


@pytest.mark.parametrize(
    "values",
    [
        {"apiKey": "ours", "allowAnonymous": True},
        {"existingSecrets": {"apiKey": {"name": "door"}}},
        {"gateway": {"env": [{"name": "VLMESH_API_KEY", "value": "ours"}]}},
    ],
)
def test_a_key_of_the_operators_is_the_only_one(helm, values):
    chart, secrets = Rendered(helm, INGRESS | values), {"door": {"api-key": "ours"}}
    assert [chart.environment(name, secrets=secrets)["VLMESH_API_KEY"] for name in ("gateway", "test")] == ["ours"] * 2
    assert "key" not in notes(helm, INGRESS | values)


def test_reused_values_that_predate_today_s_get_their_defaults(helm, tmp_path):
    """With --reuse-values, Helm reads the installed chart's values.yaml in place of this one's."""
    folder = shutil.copytree(CHART, tmp_path / "chart")
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    for name in ("allowAnonymous", "clusterDomain", "mutualTls", "upgradeCheck", "httpRoute", "serviceAccountName"):
        del values[name]
    del values["modelCache"]["setOwner"]
    (folder / "values.yaml").write_text(json.dumps(values))
    assert settings(Rendered(helm, INGRESS, chart=folder), "gateway").api_key
    assert Rendered(helm, chart=folder).pods == Rendered(helm).pods


def test_network_policies_allow_the_links_of_the_mesh_and_no_others(default, shared):
    def callers(chart):
        found = {}
        for policy in chart.all("NetworkPolicy"):
            (target,) = chart.selected(policy["spec"]["podSelector"])
            for rule in policy["spec"]["ingress"]:
                for port in rule["ports"]:
                    assert port["port"] in [declared["name"] for declared in chart.container(target)["ports"]]
                    peers = [peer.get("podSelector") for peer in rule.get("from", [{}])]
                    allowed = set().union(*(chart.selected(peer) if peer else {"others"} for peer in peers))
                    found.setdefault((target, port["port"]), set()).update(allowed)
        return found

    assert callers(default) == {
        ("gateway", "http"): {"others", "gateway", *HOOKS},
        ("scheduler", "grpc"): set(SERVICES),
        ("tokenizer", "grpc"): {"gateway"},
        ("vision-encoder", "grpc"): {"gateway", "llm-stage", "vision-encoder"},
        ("llm-stage", "grpc"): {"scheduler", "llm-stage"},
        ("redis", "redis"): {"scheduler"},
    }
    links = callers(shared)
    assert links["stage-with-encoder", "encoder-grpc"] == {"gateway", "llm-stage", "stage-with-encoder"}
    assert "stage-with-encoder" in links["llm-stage", "grpc"] & links["scheduler", "grpc"]
    assert links["stage-with-encoder", "encoder-metrics"] == links["tokenizer", "metrics"] == {"others"}


def test_budgets_autoscalers_ingress_and_monitoring(default, everything, shared):
    budgets = [shared.selected(budget["spec"]["selector"]) for budget in shared.all("PodDisruptionBudget")]
    assert budgets == [{"gateway"}, {"llm-stage", "stage-with-encoder"}, {"scheduler"}, {"tokenizer"}]
    scaled = {scaler["spec"]["scaleTargetRef"]["name"] for scaler in everything.all("HorizontalPodAutoscaler")}
    assert scaled == {f"vlmesh-{name}" for name, spec in everything.deployments.items() if "replicas" not in spec}
    assert len(scaled) == 3 and everything.deployments["llm-stage"]["replicas"] == 3
    (ingress,) = everything.all("Ingress")
    annotations = {key.rpartition("/")[2]: value for key, value in ingress["metadata"]["annotations"].items()}
    assert (annotations["proxy-buffering"], annotations["proxy-body-size"]) == ("off", "90m")
    (monitor,) = shared.all("ServiceMonitor")
    wanted = monitor["spec"]["selector"]["matchLabels"].items()
    (service,) = [service for service in shared.all("Service") if wanted <= service["metadata"]["labels"].items()]
    assert [point["port"] for point in monitor["spec"]["endpoints"]] == [p["name"] for p in service["spec"]["ports"]]
    assert not any(default.all(kind) for kind in ("Ingress", "HTTPRoute", "ServiceMonitor", "HorizontalPodAutoscaler"))


def test_model_caches_and_shared_memory(helm, default, everything, shared):
    def volumes(chart):
        return {volume.pop("name"): volume for volume in map(dict, chart.pods["llm-stage"]["spec"]["volumes"])}

    assert volumes(default)["cache"] == volumes(default)["tmp"] == {"emptyDir": {}}
    assert volumes(default)["shm"]["emptyDir"]["medium"] == "Memory"
    for chart in (everything, shared):
        (claim,) = chart.all("PersistentVolumeClaim")
        assert volumes(chart)["cache"]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    offline = Rendered(helm, {"modelCache": {"kind": "shared", "existingClaim": "models", "offline": True}})
    assert not offline.all("PersistentVolumeClaim") and offline.environment("tokenizer")["HF_HUB_OFFLINE"] == "1"
    assert {"name": "cache", "mountPath": "/cache", "readOnly": True} in offline.container("tokenizer")["volumeMounts"]


def test_a_text_model_on_one_stage_and_a_long_release_name(helm):
    values = {"encoder": {"enabled": False}, "stage": {"pipelineParallelSize": 1}}
    chart = Rendered(helm, values, release="1." + "x" * 51)
    assert chart.pods.keys() == {"gateway", "scheduler", "tokenizer", "llm-stage", "redis", *HOOKS}
    assert "WITH_IMAGE" not in chart.environment("test")
    for name in (item["metadata"]["name"] for item in chart.objects):
        assert len(name) <= 63 and name[0].isalpha() and "." not in name


@pytest.mark.parametrize(
    ("example", "size", "num_gpus", "ranks"),
    [("internvl2-26b.yaml", "26B", 3, 1), ("internvl2-40b.yaml", "40B", 5, 1), ("tensor-pipeline.yaml", "40B", 5, 2)],
)
def test_examples_take_exactly_their_gpus_and_split_as_vlmesh_plan_does(
    helm, tmp_path, monkeypatch, example, size, num_gpus, ranks
):
    monkeypatch.delenv("VLMESH_DEVICE")
    (tmp_path / "config.json").write_text(json.dumps(real_config(size)))
    model, chart = open_model(str(tmp_path))[1], Rendered(helm, example=example)
    assert sum(spec["replicas"] * gpus(chart, name) for name, spec in chart.deployments.items()) == num_gpus
    assert all(("-cuda:" in chart.container(name)["image"]) == bool(gpus(chart, name)) for name in chart.pods)
    cards = tuple(devices.Gpu(index, "card", 24 << 30) for index in range(gpus(chart, "llm-stage")))
    stages = [settings(chart, "llm-stage")] * chart.deployments["llm-stage"]["replicas"]
    if "stage-with-encoder" in chart.pods:
        for module in (devices, placement):
            monkeypatch.setattr(module, "gpus_for", lambda device: cards)
        stage, encoder = stage_with_encoder.share(settings(chart, "stage-with-encoder"), model)
        assert (stage["gpus"], stage["stage_index"], encoder["gpus"], encoder["port"]) == ("0", 0, "0", 50052)
        stages.insert(0, StageSettings(**stage))
    scheduler = settings(chart, "scheduler")
    assert (scheduler.pipeline_parallel_size, scheduler.model) == (len(stages), f"OpenGVLab/InternVL2-{size}")
    layers = plan_layers(model.decoder, [set_up(stage, cards, model).capacity for stage in stages], scheduler).layers
    plan = make_report(PlanSettings(memory=",".join(["24"] * num_gpus), tensor_parallel_size=ranks), model)
    assert [[span.start, span.stop] for span in layers] == [stage["layers"] for stage in plan["stages"]]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"stages": 3}, "stages"),
        ({"stage": {"pipelineParallelSize": 0}}, "pipelineParallelSize"),
        ({"scheduler": {"settings": {"max-model-length": 9}}}, "max-model-length"),
        ({"gateway": {"settings": {"api-key": "in the open"}}}, "api-key"),
        ({"gateway": {"settings": {"allow-anonymous": "false"}}}, "allow-anonymous"),
        ({"gateway": {"env": [{"name": "VLMESH_ALLOW_ANONYMOUS", "value": "1"}]}}, "give allowAnonymous"),
        ({"redis": {"bundled": False}}, "needs redis.url"),
        ({"redis": {"url": "redis://other"}}, "needs redis.bundled=false"),
        ({"encoder": {"shareStage0": True, "gpu": True}}, "no gpu, image"),
        ({"modelCache": {"offline": True}}, "full already"),
        ({"modelCache": {"setOwner": True}}, "setOwner needs"),
        ({"httpRoute": {"enabled": True}}, "needs httpRoute.parentRefs"),
        ({"mutualTls": False, "existingSecrets": {"tls": {"name": "ours"}}}, "contradicts"),
    ],
)
def test_values_that_cannot_work_are_refused_by_name(helm, values, cause):
    result = run_helm(helm, "template", CHART, values=values)
    assert result.returncode and cause in result.stderr


@pytest.mark.parametrize(
    ("backend", "settings"),
    [
        *((name, {}) for name in BACKENDS),
        ("", {"quantization": "int8"}),
        *(("", {"kv-cache-dtype": kind}) for kind in WIDTHS),
    ],
    ids=str,
)
def test_a_gpu_is_refused_with_just_those_values_that_a_stage_would_refuse(helm, backend, settings):
    flags = {name.replace("-", "_"): value for name, value in settings.items()}
    result = run_helm(
        helm, "template", CHART, values={"stage": {"gpu": True, "backend": backend, "settings": settings}}
    )
    if StageSettings(**flags).needs_cpu(backend):
        assert result.returncode and "need the torch back end" in result.stderr
    else:
        assert not result.returncode, result.stderr
