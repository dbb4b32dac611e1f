"""Runs the commands of docs/walkthrough.md, and compares what they print with the page."""

import re
import subprocess

import pytest

from deploy.local import cardfiles
from tests.cluster.workspace import until
from tests.docs import pages

pytestmark = pytest.mark.long

# These change nothing, so they are repeated until the cluster has caught up, as a reader would.
READS = re.compile(r"kubectl (get|gpuslice) |.*--dry-run")


def check(cluster, command, shown):
    printed = []

    def prints_what_is_shown():
        result = subprocess.run(
            ["bash", "-c", f"exec 2>&1; {command}"],
            cwd=pages.ROOT,
            env=cluster.shell_environment() | {"PYTHONIOENCODING": "utf-8"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
        )
        printed.append(result.stdout)
        return pages.comparable(result.stdout) == pages.comparable(shown)

    def difference():
        return f"`{command}` to print\n{shown}\nIt printed\n{printed[-1]}"

    if READS.match(command):
        until(prints_what_is_shown, difference)
    else:
        assert prints_what_is_shown(), f"expected {difference()}"


def test_every_command_prints_what_the_page_shows(space, real_kubelet):
    steps = pages.commands(pages.WALKTHROUGH)
    assert steps
    space.use_cards(*cardfiles.DEFAULT)
    try:
        for command, shown in steps:
            check(space.cluster, command, shown)
    finally:
        space.cluster.kubectl("delete", "--ignore-not-found", "-f", pages.ROOT / "examples" / "walkthrough")
