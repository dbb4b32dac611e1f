"""The test commands: what each selects, and that a process never holds two clusters."""

import os
import subprocess
import sys

import pytest

from deploy.local import layout

# The clusters of this small suite only note when they start and stop.
SUITE = {
    "pytest.ini": "[pytest]\nmarkers =\n  cluster\n  long\n",
    "conftest.py": """
import contextlib, pytest
from deploy.local import cluster as local_cluster
from deploy.local.sandbox import runner
pytest_plugins = ["tests.lanes"]

def note(text):
    with open("notes", "a") as file:
        print(text, file=file)

class Runner:
    def __init__(self, isolated):
        self.isolated = isolated
        note("start")

    def close(self):
        note("stop")

runner.Runner = Runner
local_cluster.running = lambda _: contextlib.closing(runner.Runner(isolated=True))

@pytest.fixture(scope="module")
def cluster(shared_cluster):
    return shared_cluster.get()

@pytest.fixture(scope="module")
def own():
    with local_cluster.running(None) as started:
        yield started
""",
    "test_a.py": "import pytest\n@pytest.mark.cluster\ndef test_shared(cluster): assert cluster",
    "test_b.py": "import pytest\n@pytest.mark.cluster\n@pytest.mark.long\ndef test_own(own): assert own",
    "test_c.py": "import pytest\n@pytest.mark.cluster\ndef test_shared(cluster): assert cluster",
}
PLAIN = {"PATH": os.environ["PATH"], "PYTHONPATH": str(layout.CHECKOUT)}  # not that of a `make` around us


@pytest.fixture
def suite(tmp_path):
    for name, text in SUITE.items():
        (tmp_path / name).write_text(text)

    def run(*arguments):
        command = [sys.executable, "-m", "pytest", "-q", *arguments]
        output = subprocess.run(command, cwd=tmp_path, env=PLAIN, capture_output=True, text=True).stdout
        return output, (tmp_path / "notes").read_text().split()

    return run


def test_the_shared_cluster_starts_once_and_stops_before_a_module_starts_its_own(suite):
    output, notes = suite()
    assert ("3 passed" in output, notes) == (True, ["start", "stop", "start", "stop"]), output


def test_a_second_cluster_beside_the_shared_one_is_refused(suite, tmp_path):
    (tmp_path / "test_both.py").write_text("def test_both(cluster, own): assert own")
    output, notes = suite("test_both.py")
    assert ("has a cluster already" in output, notes) == (True, ["start", "stop"]), output


@pytest.mark.parametrize(("named", "outcome"), [((), "2 passed"), (("test_b.py",), "1 passed")])
def test_a_long_test_runs_with_quick_only_when_it_is_named(suite, named, outcome):
    output, notes = suite("--numprocesses=1", "--dist=loadgroup", "--quick", *named)
    assert (outcome in output, notes) == (True, ["start", "stop"]), output


@pytest.mark.parametrize(("arguments", "seen"), [((), "unset"), (("NODE=gke",), "gke")])
def test_node_counts_only_on_the_command_line_of_make(tmp_path, arguments, seen):
    python = tmp_path / ".venv/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text('#!/bin/sh\nprintf %s "${NODE-unset}"\n')
    python.chmod(0o755)
    make = ["make", "-f", layout.CHECKOUT / "Makefile", "--old-file=.venv/.has-cluster", "demo", *arguments]
    under_npm = PLAIN | {"NODE": "/usr/bin/node"}
    assert subprocess.check_output(make, cwd=tmp_path, env=under_npm, text=True) == seen
