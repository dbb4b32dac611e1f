"""Each verdict of `gpuslice doctor --probe`, on a fake API server, and what its pod looks at."""

import datetime
import json
import os
import shutil
import subprocess

import msgspec
import pytest
from click import testing

from cli import main
from cli.checks import facts, node_groups, probe_container, probe_runner
from cli.cluster import own_pods
from gpuslice.api import names, records
from tests import fake_api
from tests.agent.vendors.nvidia import standin_nvml
from tests.webhook import servers

NOW = datetime.datetime(2030, 1, 1, tzinfo=datetime.UTC)
PODS = "/api/v1/namespaces/team/pods"
CARDS = (records.Card("GPU-a", "A10", 1024, True, minor=3), records.Card("GPU-b", "A10", 1024, True, minor=0))
SOUND = {"opened": ("nvidia3", "nvidiactl"), "cards": "GPU-a", "library": "libcuda.so.1", "nvml": ("GPU-a",)}
NOTHING = {"opened": (), "library": "", "nvml": None}
NO_LIBRARY = {"library": "", "nvml": None}
UNSERVED = "hand-over mode cdi does not work here: no spec; check the toolkit"
UNRESOLVABLE = "CDI device injection failed: unresolvable CDI devices "


def node(name="n1", handover="cdi", cards=CARDS, runtime="containerd://2.1.4", taints=(), **fields):
    inventory = records.encode(records.Inventory(cards, handover=handover, **fields))
    return {
        "metadata": {"name": name, "annotations": {names.INVENTORY: inventory}},
        "spec": {"taints": taints},
        "status": {"nodeInfo": {"containerRuntimeVersion": runtime}},
    }


def install(*nodes, simulated=False, agents=True):
    container = {"image": "gpuslice:1", "args": ["agent", *["--cards=/cards.yaml"] * simulated]}
    pods = [
        {
            "metadata": {"labels": {"app.kubernetes.io/component": "agent"}},
            "spec": {"nodeName": item["metadata"]["name"], "containers": [container]},
        }
        for item in (nodes if agents else ())
    ]
    return facts.Facts(names.NAMESPACE, NOW, {"nodes": {"items": nodes}, "pods": {"items": pods}}, "team")


def state(**fields):
    return {"containerStatuses": [{"name": "sidecar", "state": {}}, {"name": "probe", "state": fields}]}


def saw(**changes):
    report = msgspec.json.encode(probe_container.Report(**SOUND | changes)).decode()
    return state(terminated={"exitCode": 0, "message": report})


def waits(reason, message=""):
    return state(waiting={"reason": reason, "message": message})


def unschedulable(message):
    return {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": message}]}


def cluster(*statuses, events=()):
    """Each look at a pod finds the next of `statuses`, and then always the last. CUT fails the look."""
    api, statuses = fake_api.Server(), list(statuses)

    def advance(request):
        if request.verb != "get":
            return
        pod = api.get(request.path)
        status = statuses.pop(0) if len(statuses) > 1 else statuses[0]
        if not isinstance(status, dict):
            raise fake_api.Refusal(status, "it failed")
        placement = records.encode(records.Placement({"probe": (records.Share("GPU-a", 1),)}))
        pod["metadata"]["annotations"] = {names.INTENT: "{}", names.PLACEMENT: placement}
        pod["spec"]["nodeName"] = "" if "conditions" in status else pinned(pod)[0]
        api.put(PODS, pod | {"status": status})
        for number, message in enumerate(events):
            about = {"involvedObject": pod["metadata"], "type": "Warning", "message": message}
            api.put("/api/v1/namespaces/team/events", {"metadata": {"name": str(number)}, **about})

    api.before = advance
    return api


def created(api):
    return [request.body for request in api.sent("create")]


def pinned(pod):
    required = pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    return [term["matchFields"][0]["values"][0] for term in required["nodeSelectorTerms"]]


@pytest.fixture(autouse=True)
def _seconds_without_waiting(monkeypatch):
    monkeypatch.setattr(own_pods, "poll", lambda seconds: iter(range(int(seconds))))


def verdict(api, known=None):
    (found,) = probe_runner.probe(api.client, known or install(node()), 60)
    assert not api.items(PODS)
    return found


def check(found, level, *words):
    assert found.level == level, found
    assert bool(found.fix) == (level != "ok")
    for word in words:
        assert word in f"{found.text} fix: {found.fix}"


@pytest.mark.parametrize("mode", records.HANDOVERS)
def test_it_says_what_it_proved(mode):
    assert verdict(cluster({}, saw()), install(node(handover=mode))) == facts.Finding(
        "ok",
        f"n1 ({mode}; A10; containerd://2.1.4): The container's GPUSLICE_CARDS is GPU-a. It opens "
        "/dev/nvidiactl and /dev/nvidia3 and no other card. It has libcuda.so.1. NVML lists only that card.",
    )


@pytest.mark.parametrize(
    ("seen", "level", "words"),
    [
        (saw(opened=("nvidiactl",)), "ok", ["opens no card, and has libcuda.so"]),
        (saw(opened=("nvidia0", "nvidia3")), "FAULT", ["opens /dev/nvidia0 and /dev/nvidia3", "1.18.1"]),
        (saw(**NOTHING), "FAULT", ["attachable container has no libcuda.so", "enable_cdi"]),
    ],
)
def test_where_attaching_is_on_a_second_pod_must_get_the_driver_and_no_card(seen, level, words):
    api = cluster(saw(), seen)
    first, second = probe_runner.probe(api.client, install(node(attaches=True)), 60)
    check(first, "ok")
    check(second, level, *words)
    assert created(api)[1]["metadata"]["labels"][names.ATTACHABLE] == "true"
    assert names.PREFIX not in str(created(api)[1]["spec"]["containers"])
    assert not api.items(PODS)


FAULTS = [
    ("cdi", saw(**NOTHING), "no /dev/nvidiactl and /dev/nvidia3, and no libcuda.so", "enable_cdi = true"),
    ("operator", saw(**NOTHING), "no /dev/nvidiactl", "enable_cdi = true"),
    ("cdi", saw(opened=("nvidiactl",)), "has no /dev/nvidia3", "Generate the spec again"),
    ("operator", saw(**NO_LIBRARY), "has no libcuda.so", "Operator's toolkit"),
    ("envvar", saw(**NO_LIBRARY), "has no libcuda.so", "runtimeClassName"),
    ("gke", saw(**NO_LIBRARY), "has no libcuda.so", "agent.driverDir"),
    ("cdi", saw(opened=("nvidiactl",), refused={"nvidia3": "denied"}), "/dev/nvidia3: denied", "nvidia-smi"),
    ("cdi", saw(opened=("nvidia0", "nvidia3", "nvidiactl")), "but it opens /dev/nvidia0.", "containerEdits"),
    ("cdi", saw(opened=("nvidia0", "nvidiactl")), "but it opens /dev/nvidia0.", "stale"),
    ("cdi", saw(nvml=("GPU-a", "GPU-b")), "finds GPU-b through NVML", "stale"),
    ("cdi", saw(nvml=()), "NVML does not list GPU-a", "nvidia-smi"),
    ("cdi", saw(nvml=None, nvml_problem="Unknown Error"), "Unknown Error", "nvidia-smi"),
    ("cdi", saw(library_problem="file too short"), "does not load: file too short", "driver upgrade"),
    ("cdi", waits("CreateContainerError", f"{UNRESOLVABLE}nvidia.com/gpu=GPU-a"), "CDI", "agent.cdiDirs"),
    ("gke", waits("CreateContainerError", "no such file"), "no such file", "agent.driverDir"),
    ("cdi", waits("CreateContainerError", "no such file"), "no such file", "older than its driver"),
    *(
        (
            mode,
            state(terminated={"exitCode": 128, "reason": "StartError", "message": message}),
            message,
            fix,
        )
        for message in [f"{UNRESOLVABLE}management.nvidia.com/gpu=GPU-a"]
        for mode, fix in (("operator", "enable_cdi = true"), ("envvar", "agent.cdiDirs"))
    ),
]


@pytest.mark.parametrize(("mode", "status", "cause", "fix"), FAULTS)
def test_a_fault_has_its_cause_and_fix_and_a_forced_mode_is_blamed_first(mode, status, cause, fix):
    check(verdict(cluster(status), install(node(handover=mode))), "FAULT", cause, fix)
    forced = verdict(cluster(status), install(node(handover=mode, detected_handover="other")))
    check(forced, "FAULT", cause, "agent.handover to auto, which chooses other")


@pytest.mark.parametrize(
    ("status", "level", "words"),
    [
        (saw(cards="GPU-b"), "FAULT", "GPUSLICE_CARDS is 'GPU-b'"),
        (saw(cards=""), "FAULT", "GPUSLICE_CARDS is ''"),
        (saw(refused={"nvidia0": "Operation not permitted"}), "ok", "no other card"),
        (saw(nvml=None), "ok", "NVML was not asked"),
        (
            {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": "no"},
            "FAULT",
            "refused the pod: no",
        ),
        ({"phase": "Failed", "reason": "Evicted", "message": "low on disk"}, "unknown", "low on disk"),
        (waits("ImagePullBackOff"), "unknown", "imagePullSecrets"),
        (waits("CreateContainerConfigError", "will run as root"), "unknown", "will run as root"),
        (waits("ContainerCreating"), "unknown", "gave up waiting for the kubelet after 60 s"),
        (unschedulable("1 not enough free memory"), "unknown", "evicts no pod: 1 not enough free memory"),
        (
            state(terminated={"exitCode": 2, "message": "Usage\nNo such option\n"}),
            "unknown",
            ": No such option",
        ),
        (state(terminated={"exitCode": 0, "message": "{"}), "unknown", "result cannot be read"),
        (fake_api.CUT, "unknown", "no answer"),
    ],
)
def test_other_ends(status, level, words):
    check(verdict(cluster(status)), level, words)


def test_a_missing_handler_is_read_from_the_events():
    events = ['failed to get sandbox runtime: no runtime for "nvidia" is configured']
    check(verdict(cluster(waits("ContainerCreating"), events=events)), "FAULT", "agent.runtimeClassName")


def test_an_obstacle_that_passes_is_no_verdict():
    check(verdict(cluster(unschedulable("not yet"), waits("CreateContainerError"), saw())), "ok")


@pytest.mark.parametrize(
    ("status", "message", "level", "fix"),
    [
        (403, 'pod rejected: RuntimeClass "nvidia" not found', "FAULT", "runtimeClassName"),
        (500, 'failed calling webhook "gpu-pods.gpuslice.io"', "FAULT", "admission"),
        (403, "no PriorityClass with name gpuslice-probe was found", "unknown", "helm upgrade"),
        (403, "exceeded quota", "unknown", "--probe-namespace"),
        (fake_api.CUT, "no answer", "unknown", "--probe-namespace"),
    ],
)
def test_a_refused_pod(status, message, level, fix):
    api = cluster()
    api.fail(status, "create", message=message, lands=status != 403)
    check(verdict(api), level, message, fix)


@pytest.mark.parametrize(
    ("fields", "status", "level", "words"),
    [
        ({}, saw(library_problem="invalid ELF header", nvml=None), "ok", "does not load. NVML was not asked"),
        ({"handover": "envvar"}, saw(**NO_LIBRARY), "warning", "library was not checked"),
        (
            {"cards": (records.Card("GPU-a", "A10", 1, True),)},
            saw(opened=()),
            "warning",
            "device file was not checked",
        ),
        ({"handover": "envvar"}, saw(**NOTHING), "FAULT", "no /dev/nvidiactl"),
        ({"handover": "gke"}, saw(**NO_LIBRARY), "FAULT", "no libcuda.so"),
        ({"handover": "envvar", "detected_handover": "gke"}, saw(**NO_LIBRARY), "FAULT", "chooses gke"),
    ],
)
def test_simulated_cards_excuse_only_what_the_node_does_not_imitate(fields, status, level, words):
    check(verdict(cluster(status), install(node(**fields), simulated=True)), level, words)


def left_out(reason, **fields):
    return install(node(cards=(), left_out=(records.LeftOut("GPU-a", "A10", reason),), **fields))


@pytest.mark.parametrize(
    ("known", "level", "words"),
    [
        (
            left_out(UNSERVED, detected_handover="gke"),
            "FAULT",
            "no spec fix: Set the Helm value agent.handover",
        ),
        (left_out(UNSERVED), "FAULT", "no spec fix: check the toolkit"),
        (left_out("another device plugin serves it", detected_handover="gke"), "warning", "another device"),
        (install(node(handover="")), "unknown", "older release"),
        (install(node(), agents=False), "unknown", "no image"),
        (install(), "unknown", "no GPU node"),
    ],
)
def test_where_no_pod_is_started(known, level, words):
    api = cluster()
    check(verdict(api, known), level, words)
    assert not created(api)


def test_each_kind_gets_one_pod_that_any_of_its_nodes_may_take():
    taints = [{"key": key, "effect": "NoSchedule"} for key in ("team", "node.kubernetes.io/unschedulable")]
    t4 = (records.Card("GPU-a", "T4", 1024, True, minor=3),)
    others = (node("c", "gke"), node("d", runtime="cri-o://1.33"), node("e", cards=t4))
    api = cluster(saw())
    found = list(probe_runner.probe(api.client, install(node("a"), node("b", taints=taints), *others), 60))
    assert [finding.level for finding in found] == ["ok"] * 4
    assert found[0].text.startswith("a and 1 like it")
    assert sorted(map(pinned, created(api))) == [["a", "b"], ["c"], ["d"], ["e"]]
    assert created(api)[0]["spec"]["tolerations"] == [{"key": "team", "operator": "Exists"}]


def test_a_pod_that_cannot_be_deleted_is_named():
    api = cluster(saw())
    api.after = lambda request: (
        request.verb == "create"
        and api.patch(f"{PODS}/{request.body['metadata']['name']}", {"metadata": {"finalizers": ["stuck"]}})
    )
    proved, left = probe_runner.probe(api.client, install(node()), 60)
    check(proved, "ok")
    check(left, "warning", f"kubectl -n team delete pod {created(api)[0]['metadata']['name']}")


def test_ctrl_c_deletes_the_pod(monkeypatch):
    def interrupted(seconds):
        yield 0
        raise KeyboardInterrupt

    api = cluster({})
    monkeypatch.setattr(own_pods, "poll", interrupted)
    with pytest.raises(KeyboardInterrupt):
        verdict(api)
    assert (len(created(api)), api.items(PODS)) == (1, [])


def test_the_pod_of_a_killed_run_is_deleted_and_that_of_a_living_one_is_not():
    api, known = cluster(saw()), install(node())
    for name, age in (("killed", 61), ("living", 59)):
        pod = node_groups.manifest(node_groups.groups(known)[0], name, 60)
        pod["metadata"]["creationTimestamp"] = (NOW - datetime.timedelta(seconds=age)).isoformat()
        api.put(PODS, pod)
    list(probe_runner.probe(api.client, known, 60))
    assert [pod["metadata"]["name"] for pod in api.items(PODS)] == ["living"]


@pytest.mark.parametrize("namespace", ["", names.NAMESPACE])
def test_the_namespace_must_be_a_users(namespace, tmp_path):
    options = ["--probe", f"--probe-namespace={namespace}", f"--kubeconfig={tmp_path / 'absent'}"]
    result = testing.CliRunner().invoke(main.main, ["doctor", *options])
    assert result.exit_code == 2
    assert "not a user's namespace" in result.output


def test_the_pod_opens_each_device_and_finds_a_library_that_the_loader_does_not(tmp_path, monkeypatch):
    monkeypatch.setenv(names.CARDS_VARIABLE, "GPU-a")
    if probe_container.inspect(tmp_path).library:
        pytest.skip("this machine's loader finds a real driver")
    for name in ("dev/nvidiactl", "dev/nvidia12", "dev/nvidia-uvm", "usr/local/nvidia/lib64/libcuda.so.1"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "dev/nvidia0").mkdir()
    seen = probe_container.inspect(tmp_path)
    assert (seen.opened, list(seen.refused), seen.cards) == (("nvidia12", "nvidiactl"), ["nvidia0"], "GPU-a")
    assert seen.library == str(tmp_path / "usr/local/nvidia/lib64/libcuda.so.1")
    assert seen.library in seen.library_problem
    assert seen.nvml is None


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    ("driver", "listed"),
    [
        ("0\nGPU-a , A10\nGPU-b ,handle=4 A10\nGPU-c , A10\n", ["GPU-a", "GPU-c"]),
        ("0\nGPU-a ,handle=15 A10\n", None),
        ("9\n", None),
    ],
)
def test_the_pods_command_asks_nvml(tmp_path, driver, listed):
    standin_nvml.build(tmp_path)
    (tmp_path / "driver").write_text(driver)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "STANDIN_NVML": str(tmp_path / "driver")}
    command = [*servers.GPUSLICE, "doctor", f"{node_groups.REPORT_OPTION}={tmp_path / 'report'}"]
    subprocess.run(command, env=environment, check=True)
    report = json.loads((tmp_path / "report").read_text())
    assert (report.get("nvml"), "nvmlProblem" in report) == (listed, listed is None)
