import json

import pytest

from deploy import manifests
from deploy.local.components import charts


@pytest.fixture
def render(tmp_path):
    """The chart's objects by (kind, name), for these values."""

    def run(*options, version="1.34.0", **values):
        (tmp_path / "values.json").write_text(json.dumps(values))
        found = charts.render(
            manifests.helm_environment(), version, f"--values={tmp_path / 'values.json'}", *options
        )
        return {(document["kind"], document["metadata"]["name"]): document for document in found}

    return run
