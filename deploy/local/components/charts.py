"""Runs helm on the project's chart."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from deploy.local import layout, programs
from gpuslice.api import names

CHART = layout.CHECKOUT / "deploy" / "chart"
RELEASE = "gpuslice"


def helm(environment: Mapping[str, str], *arguments: str | Path) -> str:
    command = ["helm", f"--namespace={names.NAMESPACE}", *arguments]
    return programs.run(command, f"helm {' '.join(map(str, arguments))}", env=environment)


def render(environment: Mapping[str, str], version: str, *arguments: str) -> list[dict[str, Any]]:
    text = helm(environment, "template", RELEASE, CHART, f"--kube-version={version}", *arguments)
    return [document for document in yaml.safe_load_all(text) if document]
