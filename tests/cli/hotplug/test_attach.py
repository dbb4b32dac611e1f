"""What `attach` says of bad options, and of a node without room."""

import msgspec
import pytest
from click import testing

from cli import main
from cli.cluster import fields
from cli.hotplug import attach


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "say how much"),
        (["--memory=1Gi", "--percent=5"], "say how much"),
        (["--cards=0"], "'0' is not one amount above 0"),
        (["--memory=1Gi,core=100"], "is not one amount"),
        (["--cards=1", "--for=2"], "did you mean 2s?"),
        (["--cards=1", "--for=0"], "out of range"),
    ],
)
def test_a_bad_option_is_refused_before_the_cluster_is_asked(options, message):
    result = testing.CliRunner().invoke(main.main, ["attach", "notebook", *options])
    assert (result.exit_code, message in result.output) == (2, True), result.output


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (
            "1 gpuslice: no room (held by a, b and c), 9 node(s) didn't satisfy plugin(s) [NodeAffinity].",
            "no room (held by a, b and c)",
        ),
        (
            "1 Too many pods, 9 node(s) didn't match Pod's node affinity/selector. preemption: no",
            "Too many pods",
        ),
    ],
)
def test_only_the_reason_of_the_targets_node_is_passed_on(message, reason):
    condition = {"reason": "Unschedulable", "message": f"0/10 nodes are available: {message}"}
    assert attach._refusal(msgspec.convert({"status": {"conditions": [condition]}}, fields.Pod)) == reason
