"""The webhook admits each recipe for a server, without a warning."""

import re

import pytest
import yaml
from click import testing

from cli import main
from tests.docs import pages
from tests.webhook import helpers

RECIPES = pages.ROOT / "examples" / "serving"
SHARES = {"vllm": 20, "sglang": 20, "triton": 8, "ollama": 12, "ray-serve": 10, "kserve": 20, "rollout": 20}


def load(name):
    return yaml.safe_load((RECIPES / f"{name}.yaml").read_text())


@pytest.mark.parametrize(("name", "gib"), SHARES.items())
def test_a_recipe_gets_its_share(name, gib):
    result = testing.CliRunner().invoke(main.main, ["explain", str(RECIPES / f"{name}.yaml")])
    assert (result.exit_code, result.stderr) == (0, "")
    assert f"{gib}Gi" in result.stdout


def test_each_of_jupyterhubs_profiles_is_admitted():
    asks = []
    for profile in load("jupyterhub-values")["singleuser"]["profileList"]:
        override = profile["kubespawner_override"]
        manifest = helpers.pod(helpers.container("notebook", other=override["extra_resource_limits"]))
        manifest["metadata"]["annotations"] = override.get("extra_annotations", {})
        asks += helpers.intent_of(helpers.admit(manifest)).containers["notebook"]
    assert asks == [helpers.mib(4096), helpers.part(100, 100)]


def test_scaling_goes_by_a_metric_that_the_manual_lists():
    (name,) = re.findall(r"gpuslice_(\w+)", load("scaling")["spec"]["triggers"][0]["metadata"]["query"])
    assert f"`{name}`" in (pages.ROOT / "docs" / "reference" / "metrics.md").read_text()
