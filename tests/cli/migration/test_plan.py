import json

import pytest

from cli.checks import facts, migration
from cli.migration import plan, printer, tools
from deploy.local import layout
from gpuslice.api import names
from policies.codec import loader
from tests import fake_api
from tests.webhook.helpers import container, pod

NODE = {
    "metadata": {
        "name": "gpu-1",
        "labels": {"gpu": "on", "nvidia.com/gpu.memory": "24576"},
        "annotations": {names.HAMI_NODE: "[]"},
    },
    "status": {"allocatable": {"nvidia.com/gpu": "10"}},
}
QUOTA = {
    "metadata": {"name": "gpu", "namespace": "team"},
    "spec": {"hard": {"requests.nvidia.com/gpu": "2", "cpu": "9"}},
}


def workload(name, template):
    return {"metadata": {"name": name, "namespace": "team"}, "spec": {"template": template}}


def plugin(**selector):
    spec = {
        "containers": [container()],
        "volumes": [{"hostPath": {"path": "/var/lib/kubelet/device-plugins"}}],
        "nodeSelector": selector,
    }
    return workload("hami-device-plugin", {"spec": spec})


@pytest.fixture
def api():
    api, chat = fake_api.Server(), pod(container(other={"nvidia.com/gpumem": "900"}))
    chat["metadata"]["annotations"] = {"nvidia.com/use-gputype": "A10"}
    api.put("/api/v1/nodes", NODE)
    api.put("/api/v1/resourcequotas", QUOTA)
    api.put("/apis/apps/v1/deployments", workload("chat", chat))
    api.put("/apis/apps/v1/daemonsets", plugin(gpu="on"))
    return api


def test_the_plan_is_the_guides_and_changes_nothing(api):
    found = plan.make(api.client, names.NAMESPACE)
    guide = (layout.CHECKOUT / "docs/admins/migrate.md").read_text()
    assert "\n".join(printer.lines(found)).startswith(
        guide.partition("$ gpuslice migrate plan\n")[2].partition("...")[0]
    )
    commands = [command for step in (*found.steps, *found.back) for command in step.commands]
    in_guide = [
        line.strip().replace("NODE", "gpu-1").replace("TEAM", "team")
        for line in guide.splitlines()
        if line.startswith("   kubectl ")
    ]
    assert [line for command in commands for line in in_guide if command.startswith(line)] == in_guide
    assert {request.verb for request in api.sent()} <= {"get", "list"}
    assert json.loads(json.dumps(printer.as_json(found)))["tools"] == [{"name": "hami", "nodes": ["gpu-1"]}]


def test_what_would_be_refused_or_lose_its_cards_is_listed(api):
    api.put("/api/v1/pods", pod(container(other={"nvidia.com/gpumem": "900", "nvidia.com/vgpu": "1"})))
    exporter = pod(container(env=[{"name": names.VISIBLE_DEVICES, "value": "all"}]))
    api.put("/apis/apps/v1/daemonsets", workload("exporter", exporter))
    found = {item.name: item for item in plan.make(api.client, names.NAMESPACE).workloads}
    assert "nvidia.com/vgpu" in found["sample"].refused
    assert names.VISIBLE_DEVICES in found["exporter"].differences[0]


def test_a_plugin_without_a_label_of_its_own_is_kept_off_moved_nodes():
    (switch,) = tools.switches(NODE, [plugin(), plugin(other="pool")])
    assert '{"key": "gpuslice.io/moved", "operator": "DoesNotExist"}' in switch.off


def known(**answers):
    listed = {"nodes": [NODE], "quotas": [QUOTA]} | answers
    return facts.Facts(names.NAMESPACE, None, {name: {"items": items} for name, items in listed.items()})


def test_doctor_names_the_namespace_and_the_policy_that_it_gives_closes_the_gap():
    (finding,) = migration.old_quotas(known())
    assert (finding.level, "namespace team" in finding.text) == ("FAULT", True)
    policy = finding.fix[finding.fix.index("{") :]
    assert loader.load(policy, "the fix")[0].quota.memory == 2 * 24576
    assert not list(
        migration.old_quotas(known(policies=[{"metadata": {"name": "a"}, "data": {"a": policy}}]))
    )


def test_doctor_says_when_to_set_migration():
    (finding,) = migration.other_tools(known())
    assert (finding.level, "migration.enabled" in finding.fix) == ("warning", True)


@pytest.mark.parametrize(
    ("cards", "ours", "is_open"),
    [
        ("1", {"core": "100"}, True),
        ("0", {"memory": "60Gi"}, True),
        ("1", {"memory": "60Gi"}, False),
        ("0", {"cards": "0"}, False),
    ],
)
def test_a_quota_on_our_names_closes_the_gap_only_if_it_bounds_the_same(cards, ours, is_open):
    hard = {"requests.nvidia.com/gpu": cards} | {f"requests.{names.PREFIX}{key}": ours[key] for key in ours}
    assert bool(list(migration.old_quotas(known(quotas=[QUOTA | {"spec": {"hard": hard}}])))) == is_open


@pytest.mark.parametrize(
    "text", ['[{"id":"GPU-a","count":10,"devmem":15360}]', "GPU-a,10,15360,100,NVIDIA-Tesla T4,0,true:"]
)
def test_the_size_of_a_card_is_read_from_hamis_annotation(text):
    (finding,) = migration.old_quotas(
        known(nodes=[{"metadata": {"name": "n", "annotations": {names.HAMI_NODE: text}}}])
    )
    assert '"memory": "30Gi"' in finding.fix
