"""Runs a short program to its end, and turns its failure into a ClusterError."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from deploy.local import messages


def run(
    command: Sequence[str | Path],
    failure: str,
    *,
    input: str = "",
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> str:
    """Return its output. If it fails, the message is `failure` and then what it wrote to standard error."""
    result = subprocess.run(command, input=input, cwd=cwd, env=env, capture_output=True, text=True)
    if result.returncode != 0:
        raise messages.ClusterError(f"{failure}:\n{result.stderr.strip()}")
    return result.stdout
