"""When admission itself fails, a pod that asks for a GPU is refused, by whichever name it asks."""

import pytest

from gpuslice.k8s import kube
from policies.api import policy_set, schema
from tests.webhook import helpers

ALIASES = schema.Settings(aliases=(schema.Alias(resource="example.com/a10"),))
TAKEN_OVER = schema.Settings(take_over_nvidia_gpu=True)


def respond(pod, settings):
    def look_up(_):
        raise kube.ApiError(503, "unavailable")

    by_label = schema.PlacementPolicy(name="p", match=schema.PodMatch(namespace_labels={"tier": "low"}))
    return helpers.respond(pod, policy_set.PolicySet([settings, by_label], look_up=look_up))


@pytest.mark.parametrize(
    ("resource", "settings", "allowed"),
    [
        ("example.com/a10", ALIASES, False),
        ("nvidia.com/gpu", TAKEN_OVER, False),
        ("gpuslice.io/cards", schema.Settings(), False),
        ("nvidia.com/gpu", ALIASES, True),
        ("example.com/a10", TAKEN_OVER, True),
    ],
)
def test_the_settings_say_which_names_are_ours(resource, settings, allowed):
    response = respond(helpers.pod(helpers.container(other={resource: "1"})), settings)
    assert response["allowed"] == allowed
    assert "gpuslice failed on this pod" in str(response)


def test_tolerating_the_gpu_taint_is_not_asking():
    pod = helpers.pod(helpers.container())
    pod["spec"]["tolerations"] = [{"key": "nvidia.com/gpu", "operator": "Exists"}]
    assert respond(pod, TAKEN_OVER)["allowed"]
