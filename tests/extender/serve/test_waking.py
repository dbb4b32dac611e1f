"""The extender tells kube-scheduler of room by changing the pod that waits for it."""

import pytest

from extender.scheduler import scheduling_queue
from gpuslice.api import names
from tests import fake_api
from tests.builders import GI, ask, node, pod
from tests.extender import served


@pytest.mark.parametrize("exists", [True, False])
def test_a_pod_is_woken_for_its_turn_or_gives_it_back_if_it_is_gone(exists, monkeypatch):
    monkeypatch.setattr(scheduling_queue, "TURN_SECONDS", 3600)
    api, waiting = fake_api.Server(), pod(ask(8 * GI), name="late")
    api.put(served.NODES, node("n", 4 * GI))
    api.put(served.PODS, *[waiting] * exists)
    extender = served.Served(api)
    assert extender.filter(waiting)["NodeNames"] == []
    api.put(served.NODES, node("n", 8 * GI))
    served.until(lambda: api.sent("patch", "*/pods/late"))
    assert names.RETRY in api.sent("patch", "*/pods/late")[0].body["metadata"]["annotations"]
    served.until(lambda: extender.in_ledger() == ["default/late"] * exists)
