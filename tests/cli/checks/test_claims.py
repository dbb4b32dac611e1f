"""What `gpuslice doctor` says of ResourceClaims."""

import pytest

from cli.checks import claims
from tests.cli.checks.test_doctor import ABSENT, items, rules, run_checks


def published(driver="gpuslice.io", name="gpu-1", gate=True):
    device = {"name": name, "attributes": {"uuid": {"string": "GPU-1"}}, "allowMultipleAllocations": gate}
    return {
        "slices": items({"metadata": {}, "spec": {"driver": driver, "nodeName": "n1", "devices": [device]}})
    }


ON = {
    "mutating": {
        "metadata": {},
        "webhooks": [rules()["webhooks"][0] | {"name": "create-claims.gpuslice.io"}],
    },
    "device class": {"metadata": {}},
    **published(),
    **{
        f"{who} {right}": {"status": {"allowed": True}} for who, its in claims.RIGHTS.items() for right in its
    },
}


@pytest.mark.parametrize(
    ("changes", "level", "words"),
    [
        ({}, "ok", "are off"),
        (published("gpu.nvidia.com"), "FAULT", "Both gpuslice and the DRA driver gpu.nvidia.com"),
        (ON, "ok", "are served"),
        (ON | {"device class": ABSENT}, "FAULT", "DeviceClass gpuslice.io is missing"),
        (ON | {"slices": items()}, "FAULT", "ResourceSlice of n1 is missing"),
        (ON | published(name="gpu-2"), "FAULT", "ResourceSlice of n1 is stale"),
        (ON | published(gate=False), "warning", "DRAConsumableCapacity is off"),
        (
            ON | {"scheduler resourceclaims/binding update": {"status": {}}},
            "FAULT",
            "update resourceclaims/binding",
        ),
    ],
)
def test_it_is_said(changes, level, words):
    (finding,) = run_checks(changes)["claims"]
    assert finding.level == level
    assert words in str(finding)
