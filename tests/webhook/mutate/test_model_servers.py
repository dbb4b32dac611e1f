import pytest

from gpuslice.api import records
from tests.extender.helpers import policies
from tests.webhook.helpers import admit, container, intent_of, pod, refusal, respond

VLLM = "--gpu-memory-utilization=$(GPUSLICE_MEMORY_FRACTION)"
SGLANG = "--mem-fraction-static=$(GPUSLICE_FREE_MEMORY_FRACTION)"
IMAGE = "vllm/vllm-openai:v0.11.0"
TAKEN_OVER = policies("kind: Settings\ntakeOverNvidiaGpu: true")


def server(name="app", amounts=None, **fields):
    return container(name, **(amounts or {"memory": "20Gi"})) | fields


def warnings(manifest, *policy):
    return " ".join(respond(manifest, policies(*policy)).get("warnings", ()))


@pytest.mark.parametrize(
    ("framework", "fields", "args"),
    [
        ("vllm", {"image": IMAGE}, [VLLM]),
        ("vllm", {"args": ["model"]}, ["model", VLLM]),
        ("vllm", {"command": ["vllm", "serve", "model"]}, [VLLM]),
        ("sglang", {"command": ["python3", "-m", "sglang.launch_server"], "args": ["-x"]}, ["-x", SGLANG]),
    ],
)
def test_the_flag_is_added_once(framework, fields, args):
    manifest = pod(server(**fields), frameworks=framework)
    assert admit(admit(manifest))["spec"]["containers"][0]["args"] == args
    assert warnings(manifest) == warnings(admit(manifest)) == ""


def test_only_the_server_gets_the_flag_and_not_with_whole_cards():
    containers = server("a", image=IMAGE), server("b", args=["x"]), server("c", {"cards": 1}, image=IMAGE)
    admitted = admit(pod(*containers, frameworks="vllm"))["spec"]["containers"]
    assert [found.get("args") for found in admitted] == [[VLLM], ["x"], None]


@pytest.mark.parametrize(
    ("args", "warned"),
    [
        (["--gpu-memory-utilization", "0.9"], True),
        (["--gpu_memory_utilization=.26"], True),
        (["--gpu-memory-utilization=0.9", "--gpu-memory-utilization=0.2"], False),
        (["--gpu-memory-utilization", "$(MINE)"], False),
    ],
)
def test_the_users_own_flag_wins_with_a_warning_if_it_is_over_the_share(args, warned):
    manifest = pod(server(image=IMAGE, args=args), frameworks="vllm")
    assert admit(manifest)["spec"]["containers"][0]["args"] == args
    assert ("of a card of 80Gi, and the share is 20Gi" in warnings(manifest)) == warned
    assert warnings(manifest, "require: {level: hard}") == ""


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"command": ["bash", "-lc"], "args": ["vllm serve model"]}, f"write {VLLM} in it"),
        ({}, "it has no args to add to"),
    ],
)
def test_where_no_flag_can_be_added_the_user_is_told_to_write_it(fields, warning):
    manifest = pod(server(**fields), frameworks="vllm")
    assert admit(manifest)["spec"]["containers"][0].get("args") == fields.get("args")
    assert warning in warnings(manifest)


def test_vllm_on_a_part_of_a_card_is_warned_unless_it_has_the_flag():
    assert "vLLM takes most of its card" in warnings(pod(server(image=IMAGE)))
    assert warnings(pod(server(command=["sh", "-c", f"vllm serve m \\\n {VLLM}"]))) == ""
    assert warnings(pod(server(amounts={"cards": 1}, image=IMAGE))) == ""


def test_a_mig_resource_is_one_whole_instance_where_it_is_taken_over():
    manifest = pod(container(other={"nvidia.com/mig-3g.40gb": "1"}))
    assert admit(manifest)["spec"]["schedulerName"] == "default-scheduler"
    admitted = admit(manifest, TAKEN_OVER)
    wanted = records.Ask(memory_percent=100, core=100, select=records.Selector(models=("MIG 3g.40gb",)))
    assert intent_of(admit(admitted, TAKEN_OVER)).containers == {"app": (wanted,)}
    assert "nvidia.com/mig-3g.40gb" not in admitted["spec"]["containers"][0]["resources"]["limits"]


@pytest.mark.parametrize(
    "manifest",
    [pod(container(other={"nvidia.com/mig-1g.10gb": "2"})), pod(container(cards=2), models="1g.10gb")],
)
def test_two_instances_for_one_container_are_refused(manifest):
    assert "a container can have only one MIG instance" in refusal(manifest, TAKEN_OVER)


def test_replicas_is_checked():
    assert "'spread' is not known" in refusal(pod(server(), replicas="spread"))
    assert "a pod without a controller has no replicas" in warnings(pod(server(), replicas="apart"))


@pytest.mark.parametrize(
    ("frameworks", "fields", "args"),
    [
        ("vllm", {"image": IMAGE, "command": ["sleep", "infinity"]}, None),
        ("vllm,sglang", {"image": IMAGE}, [VLLM]),
        ("vllm", {"command": ["/start-vllm.sh"]}, [VLLM]),
        (
            "vllm",
            {"image": IMAGE, "args": ["--x", "--gpu-memory-util", "0.1"]},
            ["--x", "--gpu-memory-util", "0.1"],
        ),
    ],
)
def test_no_flag_goes_to_another_program_or_after_the_users_own_short_one(frameworks, fields, args):
    assert admit(pod(server(**fields), frameworks=frameworks))["spec"]["containers"][0].get("args") == args


def test_time_sliced_instances_stay_with_nvidias_plugin():
    manifest = pod(container(other={"nvidia.com/mig-1g.10gb.shared": "1"}))
    assert admit(manifest, TAKEN_OVER)["spec"]["schedulerName"] == "default-scheduler"
