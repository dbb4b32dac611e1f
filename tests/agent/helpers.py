"""Placed pods, and the agent's cache of them."""

import itertools
import time

import msgspec

from agent.model import allocations, pod_views
from agent.node import pod_cache
from gpuslice.api import names, objects, records
from gpuslice.k8s import kube
from tests import fake_api

CARD = records.Card("GPU-a", "NVIDIA A10", 4096, True)
OTHER_CARD = records.Card("GPU-b", "NVIDIA A10", 4096, True)
_serial = itertools.count()


def share(mib, core=0, uuid=CARD.uuid):
    return records.Share(uuid, mib, core)


def pod(name, phase="Pending", **containers):
    """Each container is its MiB, its shares, or None for no GPU. `init…` and `side…` name their kind."""
    spec, placed = objects.PodSpec(), {}
    for container, wanted in (containers or {"main": 100}).items():
        resources = objects.Resources({} if wanted is None else {names.SLOT: "1"})
        group = spec.init_containers if container.startswith(("init", "side")) else spec.containers
        group.append(
            objects.Container(container, resources, "Always" if container.startswith("side") else "")
        )
        if wanted is not None:
            placed[container] = (share(wanted),) if isinstance(wanted, int) else tuple(wanted)
    annotations = {names.PLACEMENT: records.encode(records.Placement(placed))}
    metadata = objects.Metadata(name, "default", f"uid-{next(_serial)}", "1", annotations=annotations)
    return objects.Pod(metadata, spec, objects.PodStatus(phase))


def shares_of(placed, container):
    return records.decode(records.Placement, placed.metadata.annotations[names.PLACEMENT]).containers[
        container
    ]


def served(placed, *containers):
    """The kubelet's entries for these containers, or for all."""
    uid = placed.metadata.uid
    return [
        allocations.Entry(
            uid, name, frozenset({f"{uid}/{name}"}), allocations.Grant(1, uid, name, shares_of(placed, name))
        )
        for name in containers or placed.gpu_containers
    ]


def listed(placed, entries=()):
    sidecars = [container for container in placed.spec.init_containers if container.restart_policy]
    shown = frozenset(container.name for container in (*sidecars, *placed.spec.containers))
    own = [entry for entry in entries if entry.uid == placed.metadata.uid and entry.container in shown]
    return pod_views.Listed(placed.key, shown, frozenset().union(*(entry.device_ids for entry in own)))


def bound(placed):
    """As the API server has it, on the node named `node`."""
    stored = msgspec.to_builtins(placed)
    stored["spec"]["nodeName"] = "node"
    return stored


class Watched:
    """The node's pods in `api`. A change returns once `cache` has it, unless `api.watching` is off.

    It needs the fixture `watches`.
    """

    def __init__(self):
        self.api = fake_api.Server()
        self.restart()

    def restart(self):
        """A new cache, which stays empty until the next change."""
        self.cache, self._following = pod_cache.NodePods(self.api.client, "node"), False

    def follow(self):
        """The watch's first requests are left out of the record."""
        if not self._following:
            self._following = True
            self.api.requests.clear()
            self.cache.watch.start()
            until(lambda: self.api.sent("watch"))
            self.api.requests.clear()

    def put(self, placed):
        self._change(lambda: self.api.put("/api/v1/pods", bound(placed)))
        return placed

    def finish(self, placed, phase="Failed"):
        self.put(msgspec.structs.replace(placed, status=objects.PodStatus(phase)))

    def remove(self, placed):
        self._change(lambda: self.api.remove(kube.pod_path(placed.metadata)))

    def _change(self, write):
        self.follow()
        before = self.cache.version
        write()
        until(lambda: not self.api.watching or self.cache.version > before)


def until(condition):
    deadline = time.monotonic() + 300  # only to end a test that hangs
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
