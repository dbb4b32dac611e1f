"""What each tool's names mean, under the default settings and under others."""

import typing

import pytest

from gpuslice.api import names, records
from policies.api import policy_set, schema
from tests.webhook import helpers
from webhook.dialects import builtin
from webhook.parse import native_resources

mib, part = helpers.mib, helpers.part
WHOLE = part(100, 100)
ALI, HAMI, VOLCANO = "aliyun.com/", "nvidia.com/", "volcano.sh/"
ELASTIC, KOORD, TENCENT, KAI = "elasticgpu.io/", "koordinator.sh/", "tencent.com/", ""

READINGS = [
    (ALI, "gpu-mem=4", [mib(4096)]),
    (ALI, "gpu-mem=500m", [mib(512)]),
    (ALI, "gpu-mem=1536Mi", [mib(1536)]),
    (ELASTIC, "gpu-memory=4", [mib(4)]),
    (ELASTIC, "gpu-core=30", [part(30, 30)]),
    (ELASTIC, "gpu-core=200 gpu-memory=256", [WHOLE] * 2),
    (ELASTIC, "gpu-core=125 gpu-memory=5k", [mib(4000, 100), mib(1000, 25)]),
    ("elasticgpu.com/", "gpu-core=5 gpu-memory=1k", [mib(1000, 5)]),
    ("elastic-gpu/", "gpu-percent=12500m", [part(12, 12)]),
    ("nano-gpu/", "gpu-percent=150", [WHOLE, part(50, 50)]),
    ("nano-gpu.io/", "gpu-core=10 gpu-memory=700", [mib(700, 10)]),
    (HAMI, "gpu=3 gpumem=2k gpucores=5", [mib(2000, 5)] * 3),
    (HAMI, "gpumem=4G", [mib(3815)]),
    (HAMI, "gpumem=1181116006400m", [mib(1127)]),
    (HAMI, "gpumem=900 gpumem-percentage=50", [mib(900)]),
    (HAMI, "gpu=2 gpumem-percentage=60", [part(60)] * 2),
    (HAMI, "gpumem-percentage=100", [WHOLE]),
    (HAMI, "gpucores=40", [part(100, 40)]),
    (HAMI, "gpu=1 gpumem=0", [WHOLE]),
    (HAMI, "gpu=1 gpucores=0", [part(100)]),
    (HAMI, "gpu=1 priority=0", [WHOLE]),
    (HAMI, "gpu=1 gpucores=150", [WHOLE, part(50, 50)]),
    (VOLCANO, "vgpu-number=2", [part(100)] * 2),
    (VOLCANO, "vgpu-memory=900 vgpu-memory-percentage=50", [part(50)]),
    (VOLCANO, "vgpu-memory=900 vgpu-memory-percentage=101", [mib(900)]),
    (VOLCANO, "vgpu-cores=30", [part(100, 30)]),
    (VOLCANO, "gpu-memory=1024", [mib(1024)]),
    (VOLCANO, "gpu-number=2", [WHOLE] * 2),
    (KAI, "gpu-fraction=0.125", [part(12)]),
    (KAI, "gpu-fraction=30%", [part(30)]),
    (KAI, "gpu-memory=2000 gpu-fraction-num-devices=2", [mib(2000)] * 2),
    (KAI, "gpu-memory=4GiB", [mib(4096)]),
    (KOORD, "gpu=40", [part(40, 40)]),
    (KOORD, "gpu=200", [WHOLE] * 2),
    (KOORD, "gpu-memory-ratio=200 gpu-core=150", [part(100, 75)] * 2),
    (KOORD, "gpu.shared=2 gpu-memory=8Gi", [mib(4096)] * 2),
    (TENCENT, "vcuda-core=10 vcuda-memory=4", [mib(1024, 10)]),
    (TENCENT, "vcuda-core=200 vcuda-memory=4", [WHOLE] * 2),
]
REFUSALS = [
    (HAMI, "gpumem-percentage=120", "at most 100"),
    (HAMI, "gpu=2 gpucores=150", "at most 100"),
    (HAMI, "gpu=500m gpumem=100", "whole number"),
    (HAMI, "gpu=65 gpumem=100", "64"),
    (HAMI, "gpumem=512m", "512Mi"),
    (HAMI, "gpumem=-1", "negative"),
    (HAMI, "gpu-mem=100", "did you mean nvidia.com/gpumem?"),
    (VOLCANO, "gpu-number=1 gpu-memory=100", "keep one"),
    (VOLCANO, "vgpu-memory=100 gpu-memory=100", "two ways"),
    (KAI, "gpu-fraction=1.5", "below 1"),
    (KAI, "gpu-fraction=half", "0.5"),
    (KAI, "gpu-fracton=0.5", "did you mean gpu-fraction?"),
    (KAI, "gpu-fraction=0.5 gpu-memory=100", "keep one"),
    (KAI, "gpu-fraction-num-devices=2", "add gpu-memory"),
    (KAI, "gpu-fraction=0.5 gpu-fraction-container-name=ap", "did you mean 'app'?"),
    (KOORD, "gpu-memory=4", "4Gi"),
    (KOORD, "gpu-core=30", "add koordinator.sh/gpu-memory"),
    (KOORD, "gpu-memory=1Gi gpu-memory-ratio=5", "keep one"),
    (KOORD, "gpu=20 gpu-core=30", "disagree"),
    (TENCENT, "vcuda-core=30", "add tencent.com/vcuda-memory"),
    (TENCENT, "vcuda-memory=30", "add tencent.com/vcuda-core"),
]


def fields(prefix, text):
    return {prefix + key: value for key, value in (item.split("=") for item in text.split())}


def pod(prefix, text, annotations=None, containers=("app",)):
    written = fields(prefix, text)
    subject = helpers.pod(*(helpers.container(name, other=prefix and written) for name in containers))
    subject["metadata"]["annotations"] = (annotations or {}) | ({} if prefix else written)
    return subject


def settings(**values):
    return policy_set.PolicySet([schema.Settings(**values)])


def intent(subject, policies=helpers.NO_POLICIES):
    admitted = helpers.admit(subject, policies)
    assert helpers.admit(admitted, policies) == admitted
    return helpers.intent_of(admitted)


def test_the_settings_know_every_dialect():
    assert tuple(dialect.name for dialect in builtin.ALL) == typing.get_args(schema.DialectName)


@pytest.mark.parametrize(("prefix", "text", "asks"), READINGS)
def test_a_reading_leaves_native_totals_that_mean_the_same(prefix, text, asks):
    assert intent(pod(prefix, text)).containers == {"app": tuple(asks)}
    (container,) = helpers.admit(pod(prefix, text))["spec"]["containers"]
    assert {*container["resources"]["limits"], *container["resources"]["requests"]} <= {
        *native_resources.RESOURCES,
        names.SLOT,
    }
    assert intent(helpers.pod(container)).containers == {"app": tuple(asks)}


@pytest.mark.parametrize(("prefix", "text", "fix"), REFUSALS)
def test_a_refusal_names_the_place_and_the_fix(prefix, text, fix):
    message = helpers.refusal(pod(prefix, text))
    assert fix in message
    assert ("container 'app'" if prefix else "annotation") in message


@pytest.mark.parametrize(
    ("prefix", "text"), [(ALI, "gpu-mem=0"), (HAMI, "gpu=0 gpumem=3k"), (KAI, "gpu-fraction=0")]
)
def test_zero_is_no_gpu(prefix, text):
    admitted = helpers.admit(pod(prefix, text))
    assert names.INTENT not in admitted["metadata"]["annotations"]
    assert not admitted["spec"]["containers"][0]["resources"].get("limits")


@pytest.mark.parametrize(
    ("prefix", "text", "told"),
    [
        (HAMI, "gpumem=16Gi", "as a size"),
        (ALI, "gpu-mem=4096", "4096Gi"),
        (ELASTIC, "gpu-core=150", "100% + 50%"),
    ],
)
def test_a_surprising_reading_is_told(prefix, text, told):
    (warning,) = helpers.respond(pod(prefix, text))["warnings"]
    assert told in warning


@pytest.mark.parametrize(
    ("prefix", "text", "arrangement", "strategy"),
    [
        (ALI, "gpu-mem=1", "together", "binpack"),
        (VOLCANO, "gpu-memory=100", "together", None),
        (KOORD, "gpu=50", "together", "spread"),
        (KOORD, "gpu=100", None, "spread"),
        (HAMI, "gpumem=100", None, "spread"),
    ],
)
def test_a_tool_keeps_its_habits(prefix, text, arrangement, strategy):
    found = intent(pod(prefix, text, containers="ab"))
    assert (found.arrangement, found.strategy) == (arrangement, strategy)


def test_selection_annotations_keep_their_tools_meaning():
    notes = fields(HAMI, "use-gputype=A10,T4 nouse-gputype=T4 nouse-gpuuuid=GPU-1")
    found = intent(pod(HAMI, "gpumem=100", notes | {"hami.io/gpu-scheduler-policy": "numa,binpack"}))
    assert (found.select, found.strategy) == (
        records.Selector(("A10", "T4"), ("T4",), (), ("GPU-1",)),
        "binpack",
    )
    assert intent(pod(VOLCANO, "vgpu-number=1", notes)).select.exclude_models == ()
    assert "disagree" in helpers.refusal(pod(HAMI, "gpumem=100", notes | {names.MODELS: "L4"}))


def test_a_unit_applies_to_counts_and_not_to_sizes():
    policies = settings(units={"volcano-vgpu": "10Mi"})
    assert intent(pod(VOLCANO, "vgpu-memory=300"), policies).containers["app"] == (mib(3000),)
    assert intent(pod(VOLCANO, "vgpu-memory=1Gi"), policies).containers["app"] == (mib(1024),)


def test_an_alias_is_whole_cards_of_its_models():
    policies = settings(aliases=(schema.Alias(resource="nvidia.com/big", models=("RTX 3090",)),))
    ask = records.Ask(memory_percent=100, core=100, select=records.Selector(("RTX 3090",)))
    assert intent(pod(HAMI, "big=2"), policies).containers["app"] == (ask, ask)


def test_plain_nvidia_gpu_is_served_only_when_taken_over():
    assert helpers.admit(pod(HAMI, "gpu=1")) == pod(HAMI, "gpu=1")
    policies = settings(take_over_nvidia_gpu=True)
    assert intent(pod(HAMI, "gpu=2"), policies).containers["app"] == (WHOLE, WHOLE)
    assert intent(pod(HAMI, "gpu=125m"), policies).containers["app"] == (part(12, 12),)
    assert intent(pod(HAMI, "gpu=1 gpumem=100"), policies).containers["app"] == (mib(100),)


@pytest.mark.parametrize(("prefix", "text"), [(ALI, "gpu-mem=1"), (HAMI, "gpu=1 gpumem=100")])
def test_a_dialect_that_is_off_is_left_alone(prefix, text):
    assert helpers.admit(pod(prefix, text), settings(dialects=(), take_over_nvidia_gpu=True)) == pod(
        prefix, text
    )


def test_a_copy_survives_the_api_servers_spelling_and_an_edit_wins():
    admitted = helpers.admit(pod(HAMI, "gpu=10 gpumem=100 gpucores=100"))
    for side in admitted["spec"]["containers"][0]["resources"].values():
        side[names.CORE] = "1k"
    assert helpers.admit(admitted) == admitted
    for side in admitted["spec"]["containers"][0]["resources"].values():
        side[names.MEMORY] = "10Gi"
    assert intent(admitted).containers["app"] == (mib(1024, 100),) * 10


def test_a_plain_pod_for_a_replaced_scheduler_goes_to_the_default_one():
    whole = helpers.container(other={"nvidia.com/gpu": "1"})
    named = [
        helpers.admit(helpers.pod(whole, scheduler=scheduler))["spec"]["schedulerName"]
        for scheduler in ("hami-scheduler", "volcano")
    ]
    assert named == ["default-scheduler", "volcano"]


@pytest.mark.parametrize(
    ("pod", "warning"),
    [
        (helpers.pod(helpers.container(other={"nvidia.com/gpu": "1"}), models="A100"), "takeOverNvidiaGpu"),
        (
            helpers.pod(*(helpers.container(n, other={"koordinator.sh/gpu": "60"}) for n in "ab")),
            "cannot fit one",
        ),
    ],
)
def test_a_meaning_that_cannot_be_kept_is_warned_of(pod, warning):
    assert warning in str(helpers.respond(pod)["warnings"])


def test_a_leftover_resource_and_memory_in_m_are_refused():
    leftover = helpers.container(other={"aliyun.com/gpu-mem": "4", "aliyun.com/gpu-count": "2"})
    assert "aliyun.com/gpu-count" in helpers.refusal(helpers.pod(leftover))
    kai = helpers.pod(helpers.container()) | {"metadata": {"annotations": {"gpu-memory": "2000m"}}}
    assert "did you mean 2000Mi" in helpers.refusal(kai)
    assert "did you mean 2000Mi" in helpers.refusal(helpers.pod(helpers.container(), request="memory=2000m"))


def test_two_cards_split_three_ways_stay_two_cards():
    pod = helpers.pod(*map(helpers.container, "abc"), request="cards=2", split="a=1,b=1,c=1")
    intent = helpers.intent_of(helpers.admit(pod))
    assert (intent.arrangement, {len(asks) for asks in intent.containers.values()}) == ("together", {2})
    assert sum(ask.core for asks in intent.containers.values() for ask in asks) == 200
