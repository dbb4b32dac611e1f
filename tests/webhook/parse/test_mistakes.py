"""Requests as people who come from another tool write them."""

import json
import typing

import pytest
from click import testing

from cli import main
from policies.api import policy_set, schema
from tests import builders
from tests.extender.helpers import World
from tests.webhook import helpers
from tests.webhook.helpers import container, pod
from webhook import dialects

GPU, MEMORY = "nvidia.com/gpu", "nvidia.com/gpumem"


def written(limits, annotations=None):
    return pod(container(other=limits)) | {"metadata": {"name": "a", "annotations": annotations or {}}}


@pytest.mark.parametrize(
    ("limits", "annotations", "words"),
    [
        ({}, {"aliyun.com/gpu-mem": "4"}, "put it under a container's limits"),
        ({}, {"run.ai/gpu_fraction": "0.5"}, "did you mean gpu-fraction?"),
        ({"gpu-memory": "4000"}, {}, "is an annotation, not a resource"),
        ({"nvidia.io/gpu": "1"}, {}, f"did you mean {GPU}?"),
        ({"aliyun/gpu-mem": "1"}, {}, "did you mean aliyun.com/gpu-mem?"),
        ({"nvidia.com/gpu.cores": "30"}, {}, "did you mean nvidia.com/gpucores?"),
        ({MEMORY: "900", "nvidia.com/vgpu": "3"}, {}, f"write {GPU}: 3"),
        ({MEMORY: "900", "nvidia.com/core": "5"}, {}, "write nvidia.com/gpucores: 5"),
        *(
            ({MEMORY: "900"}, {"gpuslice.io/models": f"L4{mark}T4"}, "write a list like")
            for mark in "\uff0c\u3001/&"
        ),
    ],
)
def test_a_mistake_is_refused_with_its_fix(limits, annotations, words):
    assert words in helpers.refusal(written(limits, annotations))


@pytest.mark.parametrize(
    "name", ["amd.com/gpu", "nvidia.com/hostdev", "nvidia.com/gpu.shared", "nvidia.com/mig-1g.5gb"]
)
def test_a_resource_of_another_plugin_is_no_typo(name):
    helpers.admit(written({name: "1"}))


def test_a_nodes_label_that_was_copied_to_a_pod_is_no_typo():
    helpers.admit(written({}, {"nvidia.com/gpu.memory": "24000", GPU: "1"}))


def test_a_model_may_have_the_prefix_that_hami_gives_it():
    admitted = helpers.admit(
        written({MEMORY: "900"}, {"nvidia.com/use-gputype": "NVIDIA-Tesla T4,NVIDIA-NVIDIA A10"})
    )
    assert helpers.intent_of(admitted).select.models == ("Tesla T4", "NVIDIA A10")


def test_a_request_as_a_label_is_warned_of():
    warnings = helpers.respond(pod(container(), labels={"gpu-fraction": "0.5"}))["warnings"]
    assert warnings == ["label gpu-fraction has no effect; write it as an annotation"]


def test_a_dialects_resources_can_be_renamed():
    assert set(typing.get_args(schema.DialectResource)) == {*dialects.RESOURCES, GPU}
    policies = policy_set.PolicySet(
        [schema.Settings(resource_names={GPU: "nvidia.com/vgpu", MEMORY: "a.io/mem"})]
    )
    admitted = helpers.admit(written({"nvidia.com/vgpu": "2", "a.io/mem": "900"}), policies)
    assert helpers.intent_of(admitted).containers == {"app": (helpers.mib(900),) * 2}
    assert helpers.admit(admitted, policies) == admitted
    with pytest.raises(ValueError, match="cannot stand for"):
        schema.Settings(resource_names={GPU: MEMORY})


def test_all_of_the_compute_in_hami_keeps_the_card_to_itself():
    admitted = helpers.admit(written({MEMORY: "900", "nvidia.com/gpucores": "100"}))
    (alone,) = helpers.intent_of(admitted).containers["app"]
    for first, second in ((alone, builders.ask(1)), (builders.ask(1), alone)):
        world = World(builders.node("n", 8192))
        assert world.place(builders.pod(first)).placement.containers["main"][0].memory_mib == first.memory_mib
        assert world.refusal(builders.pod(second))


def explain(manifest):
    return testing.CliRunner().invoke(main.main, ["explain", "-"], input=json.dumps(manifest))


ASKING = {"resources": {"limits": {MEMORY: 900}}}
TEMPLATE = {"template": {"spec": {"containers": [{"name": "main", **ASKING}]}}}


@pytest.mark.parametrize(
    ("kind", "spec", "path"),
    [
        ("InferenceService", {"predictor": {"model": ASKING}}, "spec.predictor.model"),
        ("InferenceService", {"predictor": {"model": {"name": "", **ASKING}}}, "spec.predictor.model"),
        (
            "TrainJob",
            {"trainer": {"image": "a", "command": [], "resourcesPerNode": ASKING["resources"]}},
            "trainer.resourcesPerNode",
        ),
        ("RayCluster", {"workerGroupSpecs": [TEMPLATE]}, "spec.workerGroupSpecs[0].template.spec"),
        (
            "LeaderWorkerSet",
            {"leaderWorkerTemplate": {"workerTemplate": TEMPLATE["template"]}},
            "workerTemplate.spec",
        ),
        ("JobSet", {"replicatedJobs": [{"template": {"spec": TEMPLATE}}]}, "[0].template.spec.template.spec"),
        ("PyTorchJob", {"pytorchReplicaSpecs": {"Worker": TEMPLATE}}, "Worker.template.spec"),
        (
            "Workflow",
            {
                "templates": [{"script": ASKING}],
                "volumeClaimTemplates": [{"resources": {"requests": {"storage": "1Gi"}}}],
            },
            "spec.templates[0].script",
        ),
    ],
)
def test_explain_reads_the_pods_of_any_object(kind, spec, path):
    result = explain(
        {"apiVersion": "example.com/v1", "kind": kind, "metadata": {"name": "a\U0001f680"}, "spec": spec}
    )
    title, first = result.stdout.splitlines()[:2]
    assert (title.startswith(f"{kind} default/a\U0001f680 at "), title.endswith(path)) == (True, True)
    assert ("900Mi" in first, result.stdout.count(kind)) == (True, 1)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"resources": {"limits": {"amd.com/gpu": 1}}},
            "amd.com/gpu is left to the device plugin of amd.com",
        ),
        ({"resources": {"claims": [{"name": "gpu"}]}}, "the ResourceClaim 'gpu' is left to its DRA driver"),
        ({"limits": {GPU: 1}}, "put it under a container's resources.limits"),
    ],
)
def test_explain_says_what_is_there_and_who_serves_it(fields, words):
    assert words in explain(pod({"name": "main", **fields})).output
