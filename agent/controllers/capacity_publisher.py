"""Shows the total memory and compute of the cards as capacity in the node's status, if that is turned on."""

import collections
import threading
from collections.abc import Iterable, Mapping, Sequence

from agent.controllers import inventory
from agent.model import allocations
from agent.node import pod_cache
from gpuslice.api import objects, records
from gpuslice.k8s import kube
from gpuslice.server import loops
from policies.api import node_capacity, policy_set
from policies.cache import policy_informer

_CHECK_SECONDS = 1.0


class CapacityPublisher:
    """Without policies to follow it is turned off, and removes the capacity that an earlier agent left."""

    def __init__(
        self,
        api: kube.Client,
        publisher: inventory.Publisher,
        node_pods: pod_cache.NodePods,
        policies: policy_informer.PolicyInformer | None,
    ) -> None:
        self._api = api
        self._state = publisher.state
        self._pods = node_pods
        self._policies = policies
        self._up_to_date: object = None  # what last needed no change

    def start(self, stopped: threading.Event) -> None:
        loops.Loop("publishing the node's capacity", self._step, stopped, _CHECK_SECONDS).start()

    def _step(self) -> None:
        node, policies = self._state.node, self._policies
        if not node or (policies and not (policies.synced.is_set() and self._pods.watch.synced.is_set())):
            return
        given = policies and (self._state.current_cards().offered, self._pods.live(), policies.current)
        if (node, given) == self._up_to_date:  # cheap, as unchanged parts are the same objects
            return
        target = wanted(node, *given) if given else {}
        if capacity := changes(node, target):
            self._api.patch(f"/api/v1/nodes/{node.metadata.name}/status", {"status": {"capacity": capacity}})
        else:
            self._up_to_date = (node, given)


def wanted(
    node: objects.Node,
    cards: Sequence[records.Card],
    live: Iterable[objects.Pod],
    policies: policy_set.PolicySet,
) -> dict[str, int]:
    """Never less than is granted: a restarted kubelet kills running pods that no longer fit a total."""
    result = collections.Counter(node_capacity.of_cards(cards, node.metadata.labels, policies))
    gpu_pods = [pod for pod in live if pod.gpu_containers and not pod.released]
    uuids = {card.uuid for card in cards}
    requested: collections.Counter[str] = collections.Counter()
    for pod in gpu_pods:
        requested.update(_requests(pod))
        placed = allocations.placed_cards(pod)
        if not (placed and placed <= uuids):  # its card is gone, so it takes nothing from those that are left
            result.update(_requests(pod))
    floor = node_capacity.advertised(node.status.capacity) if gpu_pods else {}
    return {name: max(result[name], requested[name], floor.get(name, 0)) for name in node_capacity.RESOURCES}


def changes(node: objects.Node, target: Mapping[str, int]) -> dict[str, str | None]:
    """For a merge patch. An empty `target` takes the totals away, so that none is enforced."""
    current = node_capacity.advertised(node.status.capacity)
    differing = (name for name in node_capacity.RESOURCES if current.get(name) != target.get(name))
    return {name: str(target[name]) if name in target else None for name in differing}


def _requests(pod: objects.Pod) -> collections.Counter[str]:
    found: collections.Counter[str] = collections.Counter()
    for container in pod.spec.all_containers:
        found.update(node_capacity.advertised(container.resources.limits))
    return found
