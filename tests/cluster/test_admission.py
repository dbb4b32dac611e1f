"""What users meet at `kubectl apply`, and how gpuslice gets on with other admission controllers."""

import json

import pytest

from gpuslice.api import names
from tests.cluster import workspace
from tests.cluster.workspace import container, pod


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet", "DaemonSet", "Job", "CronJob"])
def test_a_bad_template_is_refused_at_apply_and_a_good_one_is_not_changed(space, kind):
    bad = space.apply(workspace.workload(kind, pod("bad", container("trainer", cards="0.5"))), check=False)
    assert bad.returncode == 1
    assert "container 'trainer'" in bad.stderr
    assert "write gpuslice.io/percent: 50" in bad.stderr
    good = workspace.workload(kind, pod("good", container(limits={"aliyun.com/gpu-mem": 2})))
    path = f"/apis/{good['apiVersion']}/namespaces/{space.name}/{kind.lower()}s"
    assert names.PREFIX not in str(space.api.create(path, good, {"dryRun": "All"}))


def test_a_request_that_no_card_could_hold_is_warned_of(space):
    def warning():
        command = ("-n", space.name, "create", "--dry-run=server", "-f", "-")
        return space.cluster.kubectl(*command, input=json.dumps(pod("huge", container(memory="81Gi")))).stderr

    # The webhook may be yet to hear that an earlier test's cards are gone.
    workspace.until(lambda: "the largest card is NVIDIA A100-SXM4-80GB with 80Gi" in warning(), warning)
