"""The guides show what the commands really print. The walk-through itself runs among the cluster tests."""

import shlex

import pytest
from click import testing

from cli import main
from tests.docs import pages

OFFLINE = ("gpuslice explain ", "gpuslice kueue-config ", "gpuslice policy ")
SHOWN = [step for page in pages.PAGES if page != pages.WALKTHROUGH for step in pages.commands(page)]


@pytest.mark.parametrize("command", [command for command, _ in SHOWN if command.startswith(OFFLINE)])
def test_a_command_that_needs_no_cluster_prints_what_is_shown(command, monkeypatch):
    monkeypatch.chdir(pages.ROOT)
    printed = testing.CliRunner().invoke(main.main, shlex.split(command)[1:]).output
    assert pages.comparable(printed) == pages.comparable(dict(SHOWN)[command])


def test_pages_that_repeat_a_step_of_the_walk_through_show_its_output():
    steps = pages.commands(pages.WALKTHROUGH)
    outputs = {(command, pages.comparable(output)) for command, output in steps}
    repeated = {(command, pages.comparable(output)) for command, output in SHOWN if command in dict(steps)}
    assert repeated
    assert repeated - outputs == set()
