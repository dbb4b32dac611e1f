"""Under the printed rules, a model of Kueue charges what a pod holds, or else admission warns."""

import functools
import itertools
import json
import re
from fractions import Fraction

import pytest
import yaml
from click import testing

from cli import main
from gpuslice.api import names
from policies.api import policy_set
from policies.codec import loader
from tests.docs import pages
from tests.webhook import helpers
from tests.webhook.helpers import container, pod
from tests.webhook.kueue import kueue_model
from webhook.dialects import builtin
from webhook.dialects.declarations import Role
from webhook.offline import manifests

QUEUED = {"kueue.x-k8s.io/queue-name": "experiments"}
HEAD = "apiVersion: gpuslice.io/v1\nkind: "
SETTINGS = f"{HEAD}Settings\n"
TAKE_OVER = f"{SETTINGS}takeOverNvidiaGpu: true"
DEFAULT_CORE = f"{HEAD}PlacementPolicy\nname: all\ndefaults: {{core: 10}}"
CUSTOM = f"""{SETTINGS}units: {{gpushare: MiB, hami: 10Mi}}
aliases: [{{resource: example.com/a10, models: [A10]}}]
resourceNames: {{volcano.sh/vgpu-number: example.com/count, nvidia.com/gpumem: example.com/mem}}
"""
KINDS = ("Pod", "Job")
CARDS = ("1Gi", "80Gi")  # a count that is right for only one size of card is not right
EXAMPLES = [
    path
    for path in sorted((pages.ROOT / "examples").rglob("*.yaml"))
    if "containers:" in path.read_text() and path.name != "no-unit.yaml"
]
SAMPLES = {
    Role.CARDS: ("0", "1", "2"),
    Role.MEMORY: ("3", "2Gi"),
    Role.MEMORY_PERCENT: ("40", "100"),
    Role.MEMORY_FRACTION: ("0.5",),
    Role.CORE: ("30", "200"),
    Role.PERCENT: ("25",),
    Role.PRIORITY: ("1",),
}


def run(*arguments, stdin=None):
    return testing.CliRunner().invoke(main.main, arguments, input=stdin)


@functools.cache
def printed(card, policy):
    result = run("kueue-config", "--card", card, "--policy", "-", stdin=policy)
    assert result.exit_code == 0, result.output
    return kueue_model.load(yaml.safe_load(result.stdout))


@functools.cache
def policies(text):
    return policy_set.PolicySet(loader.load(text.encode(), "the test"))


def labelled(subject, labels=QUEUED):
    metadata = subject.get("metadata", {})
    return subject | {"metadata": metadata | {"labels": metadata.get("labels", {}) | labels}}


def workload(kind, subject, labels=QUEUED):
    if kind == "Pod":
        return labelled(subject, labels)
    spec = {"template": {"metadata": subject["metadata"], "spec": subject["spec"]}}
    body = {"metadata": {"name": "sample", "labels": labels}, "spec": spec}
    if kind == "CronJob":
        body = {"metadata": {"name": "sample"}, "spec": {"jobTemplate": body}}
    return {"kind": kind, **body}


def warnings(body, policy=SETTINGS):
    """The server's, which must be those of `explain` too."""
    response = helpers.respond(body, policies(policy), kind={"kind": body["kind"]})
    assert response["allowed"], response
    served = [text for text in response.get("warnings", ()) if "Kueue" in text]
    (found,) = manifests.find(json.dumps(body).encode(), "the test")
    assert [text for text in manifests.decide(found, policies(policy)).warnings if "Kueue" in text] == served
    return served


def is_counted_rightly(kind, subject, policy, card):
    admitted = helpers.admit(subject, policies(policy))
    intent = helpers.intent_of(admitted).containers
    percent = Fraction(kueue_model.quantity(card), 100)

    def holds(member):
        asks = intent.get(member["name"], ())
        memory = sum(ask.memory_mib * 2**20 + ask.memory_percent * percent for ask in asks)
        return {names.MEMORY: memory, names.CORE: sum(ask.core for ask in asks)}

    held = kueue_model.pod_requests(admitted["spec"], holds)
    spec = (admitted if kind in ("Pod", "Deployment") else subject)["spec"]
    charge = kueue_model.charge(spec, printed(card, policy))
    return (
        {name for name in charge if "/" in name} <= held.keys()
        and charge.get(names.CORE, 0) == held[names.CORE]
        and abs(charge.get(names.MEMORY, 0) - held[names.MEMORY]) < 2**20
    )


def check(kind, subject, policy=SETTINGS):
    """Whether the count is right. There must be a warning if it is not, and none if it is."""
    right = all(is_counted_rightly(kind, subject, policy, card) for card in CARDS)
    assert bool(warnings(workload(kind, subject), policy)) != right, (kind, subject)
    return right


def asks(subject, policy):
    response = helpers.respond(subject, policies(policy))
    return response["allowed"] and names.INTENT.split("/")[1] in str(helpers.patch_of(response))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_example_is_counted_rightly_or_warned_of(path, kind):
    for found in manifests.find(path.read_bytes(), path.name):
        subject = found.body | {"metadata": found.body["metadata"] | {"labels": {}}}
        if asks(subject, SETTINGS):
            check(kind, subject)
        else:
            # It gets cards later, or by a claim, which Kueue counts by rules of its own; or it is Ray's head.
            assert path.parent.name in ("attach", "claims") or path.stem == "ray-serve"


@pytest.mark.parametrize(
    "policy", [SETTINGS, TAKE_OVER, DEFAULT_CORE], ids=["plain", "taken over", "default"]
)
@pytest.mark.parametrize("dialect", builtin.ALL, ids=lambda dialect: dialect.name)
def test_every_mix_of_a_dialects_fields_is_counted_rightly_or_warned_of(dialect, policy):
    checked = 0
    for size in (1, 2, 3):
        for fields in itertools.combinations(dialect.fields, size):
            for values in itertools.product(*(SAMPLES[dialect.fields[name]] for name in fields)):
                written = dict(zip(fields, values, strict=True))
                subject = pod(container(other={} if dialect.container_annotation else written))
                subject["metadata"]["annotations"] = written if dialect.container_annotation else {}
                if asks(subject, policy):
                    checked += len([check(kind, subject, policy) for kind in KINDS])
    assert checked


def theirs(**amounts):
    return container(other=amounts)


VGPU = {"volcano.sh/vgpu-number": "2", "volcano.sh/vgpu-memory": "3000", "volcano.sh/vgpu-cores": "10"}
HAMI = {"nvidia.com/gpumem": "3000", "nvidia.com/gpucores": "10"}


@pytest.mark.parametrize(
    ("subject", "policy", "as_pod", "as_job"),
    [
        (pod(container(memory="4Gi", core=30)), SETTINGS, True, True),
        (pod(container(memory="4G")), SETTINGS, True, True),
        (pod(container(memory_percent=33)), SETTINGS, True, True),
        (pod(container(percent=230)), SETTINGS, True, True),
        (pod(container(cards=2)), SETTINGS, True, True),
        (pod(container(percent=50), container("b", memory="1Gi"), container("c")), SETTINGS, True, True),
        (pod(container(memory="1Gi"), init=[container("i", memory="8Gi")]), SETTINGS, True, True),
        (pod(container(percent=5), init=[container("i", memory="8Gi", sidecar=True)]), SETTINGS, True, True),
        (pod(container(percent=50), init=[container("i", memory="8Gi")]), SETTINGS, False, False),
        (pod(container(core=30)), SETTINGS, False, False),
        (pod(container(cards=2, memory="8Gi")), SETTINGS, False, False),
        (pod(container(), request="memory=4Gi,core=20"), SETTINGS, True, False),
        (pod(container(memory="4Gi")), DEFAULT_CORE, True, False),
        (pod(container(memory="4Gi", core=0)), DEFAULT_CORE, True, True),
        (pod(theirs(**HAMI)), SETTINGS, True, True),
        (pod(theirs(**HAMI, **{"nvidia.com/gpu": "1"})), SETTINGS, False, False),
        (pod(theirs(**{"nvidia.com/gpu": "2"})), TAKE_OVER, True, True),
        (pod(theirs(**VGPU)), SETTINGS, False, True),
        (pod(theirs(**VGPU), container("b", other=VGPU)), SETTINGS, False, False),
        (pod(theirs(**{"aliyun.com/gpu-mem": "2"})), SETTINGS, True, True),
        (pod(theirs(**{"aliyun.com/gpu-mem": "2000"})), CUSTOM, True, True),
        (pod(theirs(**{"example.com/a10": "2"})), CUSTOM, True, True),
        (pod(theirs(**{"example.com/mem": "300"})), CUSTOM, True, True),
        (pod(theirs(**{"example.com/count": "2", "volcano.sh/vgpu-memory": "300"})), CUSTOM, False, True),
    ],
)
def test_which_requests_are_counted_rightly(subject, policy, as_pod, as_job):
    kinds = ("Pod", "Deployment", "Job", "CronJob", "StatefulSet")
    assert [check(kind, subject, policy) for kind in kinds] == [as_pod] * 2 + [as_job] * 3


@pytest.mark.parametrize(
    ("subject", "policy"),
    [
        (pod(container(core=30)), SETTINGS),
        (pod(container(cards=1, memory="8Gi")), SETTINGS),
        (pod(container(cards=1, memory="8Gi", core=0)), DEFAULT_CORE),
        (pod(container(), request="percent=20"), SETTINGS),
        (pod(container(memory="4Gi")), DEFAULT_CORE),
        (pod(theirs(**HAMI, **{"nvidia.com/gpu": "1"})), SETTINGS),
    ],
)
def test_the_advice_keeps_the_share_and_ends_the_warning(subject, policy):
    (warning,) = warnings(workload("Job", subject), policy)
    advised = re.search(r"; put (.*) in its limits instead", warning)[1]
    fixed = pod(container(other=dict(pair.split(": ") for pair in advised.split(", "))))
    assert check("Job", fixed, policy)
    before, after = (helpers.intent_of(helpers.admit(each, policies(policy))) for each in (subject, fixed))
    assert before.containers == after.containers


def test_advice_that_would_use_fewer_cards_says_so():
    (warning,) = warnings(workload("Job", pod(container(cards=2, memory="8Gi"))))
    assert warning == (
        "container 'app': Kueue counts 8Gi plus 200% of a card's memory and 200% of compute for "
        "gpuslice.io/cards: 2, gpuslice.io/memory: 8Gi, but it gets 8Gi and no compute; "
        "if 1 card will do, put gpuslice.io/memory: 8Gi in its limits instead"
    )


def test_only_what_kueue_manages_is_warned_of():
    subject = pod(container(core=30))
    assert not any(warnings(workload(kind, subject, {})) for kind in (*KINDS, "CronJob"))
    assert not warnings(workload("DaemonSet", subject))
    assert not warnings(workload("Job", pod(container())))
    assert warnings(workload("Job", labelled(subject), {}))  # Kueue takes its pods as plain ones


def test_explain_reads_the_label_of_another_projects_object():
    body = workload("JobSet", pod(container(), request="memory=4Gi")) | {"apiVersion": "example.com/v1"}
    assert "Kueue counts no memory and no compute" in run("explain", "-", stdin=json.dumps(body)).stderr


@pytest.mark.parametrize("resource", names.NODE_RESOURCES)
def test_the_resources_that_admission_adds_cost_nothing(resource):
    assert kueue_model.charge(pod(theirs(**{resource: "1"}))["spec"], printed("80Gi", SETTINGS)) == {}


def test_what_other_plugins_serve_keeps_its_own_quota():
    limits = {"nvidia.com/gpu": 1, "aliyun.com/gpu-mem": 2}
    rules = printed("80Gi", f"{SETTINGS}dialects: [hami]")
    assert kueue_model.charge(pod(theirs(**limits))["spec"], rules) == limits


def test_a_hundred_single_percents_fit_the_quota_of_one_card():
    charge = kueue_model.charge(pod(container(percent=1))["spec"], printed("80Gi", SETTINGS))
    assert 0 <= 80 * 2**30 - 100 * charge[names.MEMORY] < 100


def test_without_options_it_says_which_card_it_assumes():
    bare, sized = run("kueue-config").stdout, run("kueue-config", "--card", "80 GiB").stdout
    assert yaml.safe_load(bare) == yaml.safe_load(sized)
    assert "only a default" in bare
    assert "only a default" not in sized


@pytest.mark.parametrize("size", ["80", "80GB", "A100", "", "0Gi", "-1Gi", "1Ki", "9999Pi", "mini"])
def test_a_bad_size_is_a_usage_error(size):
    result = run("kueue-config", "--card", size)
    assert result.exit_code == 2
    assert f"'--card': '{size}' is not the memory of a card; write it in Gi or Mi" in result.stderr


def test_bad_settings_print_no_configuration():
    result = run("kueue-config", "--policy", "-", stdin=f"{SETTINGS}dialects: [hamy]")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "hamy" in result.stderr


def test_the_guide_shows_the_example_files():
    guide = (pages.DOCS / "admins" / "kueue.md").read_text()
    for name in ("queues.yaml", "job.yaml"):
        assert (pages.ROOT / "examples" / "kueue" / name).read_text() in guide
