"""No fault of the soak leaves anything for the next to trip over, however slowly the cluster recovers."""

import itertools
import types

import pytest

from bench import soak
from bench.soaking import faults
from deploy.local import messages
from gpuslice.api import names, records
from gpuslice.k8s import kube
from tests import fake_api

CARDS = {node: [{"model": "Tesla T4", "memory": "16Gi"}] for node in ("node-1", "node-2")}
KINDS = (
    *("node record corrupt", "node re-added", "card failed", "policy edited"),
    *("kubelet killed", "agent killed", "apiserver killed", "apiserver paused"),
)
LAG = 5
BINDINGS = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings"


class SlowCluster:
    """What it has to mend takes LAG looks at it. Every other write to its API lands unanswered."""

    def __init__(self):
        self._server = fake_api.Server()
        self._server.put("/api/v1/nodes", *({"metadata": {"name": node}} for node in CARDS))
        self._server.put(BINDINGS, {"metadata": {"name": "gpuslice-records"}})
        self._server.after = self._written
        self.api, self.processes = self._server.client, self
        self.pending = {}  # what is broken, and for how many more looks
        self.seems_ready = self.real_kubelet = True
        self._answers = itertools.cycle([True, False])

    def wait(self, goal, reached):
        if not any(reached() for _ in range(10 * LAG)):
            raise messages.ClusterError(f"gave up waiting for {goal}")

    def wait_ready(self):
        self.set_cards()
        if not self.seems_ready:
            self.pending.pop("kubelet", None)
        self.seems_ready = True

    def set_cards(self, *_):
        before = self.pending
        self.pending = {what: looks - (what != "kubelet") for what, looks in before.items() if looks}
        if "apiserver" in self.pending:
            raise kube.ApiError(0, "no answer")
        if "inventory" in self.pending:
            raise records.RecordError("Object missing required field `uuid`")

    def start(self, name):
        if (component := name.partition("-")[0]) != "agent":
            self.pending[component] = LAG
        if component == "kubelet":  # it registers its node
            self._server.put("/api/v1/nodes", {"metadata": {"name": name.partition("-")[2]}})

    def kill(self, *_):
        """Changes nothing that takes time to mend."""

    stop = send = kill

    def _written(self, request):
        if request.verb == "create" or request.path.startswith(BINDINGS):
            return  # the soak is being set up
        if request.verb == "delete" or request.path.endswith("/status"):
            self.seems_ready = False
        elif names.INVENTORY in request.body.get("metadata", {}).get("annotations", {}):
            self.pending["inventory"] = LAG
        if next(self._answers):
            raise fake_api.Refusal(fake_api.CUT, "no answer")


@pytest.fixture
def cluster():
    return SlowCluster()


@pytest.fixture
def breaker(cluster, monkeypatch):
    monkeypatch.setattr(faults, "time", types.SimpleNamespace(sleep=lambda _: None))
    return faults.Faults(cluster, None, CARDS, 0, seed=1)


@pytest.mark.parametrize("first", KINDS)
def test_the_cluster_has_recovered_from_a_fault_before_the_next(cluster, breaker, first):
    for kind in itertools.chain.from_iterable((first, second) for second in KINDS):
        breaker.cause(kind)
        assert cluster.pending == {}, kind
    assert breaker.done.total() == 2 * len(KINDS)


def test_an_inventory_that_is_never_mended_fails_the_soak(cluster, breaker):
    cluster.pending["inventory"] = 1000
    with pytest.raises(messages.ClusterError, match="the cluster to recover") as failure:
        breaker.cause("policy edited")
    assert "missing required field" in str(failure.value.__cause__)


def test_only_what_has_stopped_dwindling_counts_as_lasting(monkeypatch):
    clock = itertools.count(step=soak._SETTLE_SECONDS / 3)
    monkeypatch.setattr(soak, "time", types.SimpleNamespace(monotonic=clock.__next__, sleep=lambda _: None))
    dwindling = [set(range(count)) for count in range(20, 0, -1)]
    assert soak._remaining(iter([*dwindling, set()]).__next__) == set()
    assert soak._remaining(itertools.chain(dwindling, itertools.repeat({0})).__next__) == {0}
