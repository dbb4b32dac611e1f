"""Placed pods, and an API server in memory whose watch can be held back."""

import itertools
import time

import msgspec

from agent import grants, identity
from gpuslice import kube, names, objects, records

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
        grants.Entry(
            uid, name, frozenset({f"{uid}/{name}"}), grants.Grant(1, uid, name, shares_of(placed, name))
        )
        for name in containers or placed.gpu_containers
    ]


def listed(placed, entries=()):
    sidecars = [each for each in placed.spec.init_containers if each.restart_policy]
    shown = frozenset(each.name for each in (*sidecars, *placed.spec.containers))
    own = [each for each in entries if each.uid == placed.metadata.uid and each.container in shown]
    return identity.Listed(placed.key, shown, frozenset().union(*(each.device_ids for each in own)))


class Api:
    """The part of kube.Client that reads pods. Changes reach `mirror` unless `watching` is off."""

    def __init__(self):
        self.pods = {}
        self.mirror = None
        self.watching = True
        self.lists = 0
        self.failures = 0
        self.on_list = lambda: None

    def put(self, placed):
        version = str(next(_serial))
        self.pods[placed.key] = msgspec.to_builtins(placed)
        self.pods[placed.key]["metadata"]["resourceVersion"] = version
        if self.watching:
            self.mirror.put(msgspec.convert(self.pods[placed.key], self.mirror.watch._decoder.type))
        return placed

    def finish(self, placed, phase="Failed"):
        self.put(msgspec.structs.replace(placed, status=objects.PodStatus(phase)))

    def remove(self, placed):
        del self.pods[placed.key]
        if self.watching:
            self.mirror.remove(placed)

    def read(self, path, kind, query=None):
        if self.failures:
            self.failures -= 1
            raise kube.ApiError(0, "no answer from the API server")
        if path == "/api/v1/pods":
            self.lists += 1
            self.on_list()
            found = {"metadata": {}, "items": list(self.pods.values())}
        elif not (found := self.pods.get("/".join(path.split("/")[-3::2]))):
            raise kube.ApiError(404, "not found")
        return msgspec.json.decode(msgspec.json.encode(found), type=kind)


def until(condition):
    deadline = time.monotonic() + 300  # only to end a test that hangs
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
