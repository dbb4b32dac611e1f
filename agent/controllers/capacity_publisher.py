"""Keeps the optional totals in the node's status."""

import collections
import logging
import threading
from collections.abc import Iterable, Mapping, Sequence

from agent.controllers import inventory
from agent.node import pod_cache
from gpuslice.api import objects, pod_allocations, records
from gpuslice.k8s import kube
from policies.api import node_capacity, policy_set
from policies.cache import policy_informer

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1.0


class Advertiser:
    """Without policies to follow, totals are off, and it removes any that an earlier agent left."""

    def __init__(
        self,
        api: kube.Client,
        publisher: inventory.Publisher,
        node_pods: pod_cache.NodePods,
        policies: policy_informer.Follower | None,
    ) -> None:
        self._api = api
        self._publisher = publisher
        self._pods = node_pods
        self._policies = policies
        self._settled: object = None  # what last needed no change

    def start(self, stopped: threading.Event) -> None:
        def run() -> None:
            while not stopped.wait(_CHECK_SECONDS):
                try:
                    self._step()
                except kube.ApiError as error:
                    log.warning("cannot advertise the node's totals: %s", error)

        threading.Thread(target=run, name="totals", daemon=True).start()

    def _step(self) -> None:
        node, policies = self._publisher.node, self._policies
        if not node or (policies and not (policies.synced.is_set() and self._pods.watch.synced.is_set())):
            return
        given = (self._publisher.current().offered, self._pods.live(), policies.current) if policies else None
        if (node, given) == self._settled:  # cheap, as each is the same object until a watch replaces it
            return
        target = wanted(node, *given) if given else {}
        if capacity := changes(node, target):
            self._api.patch(f"/api/v1/nodes/{node.metadata.name}/status", {"status": {"capacity": capacity}})
        else:
            self._settled = (node, given)


def wanted(
    node: objects.Node,
    cards: Sequence[records.Card],
    live: Iterable[objects.Pod],
    policies: policy_set.PolicySet,
) -> dict[str, int]:
    """Never less than is granted: a restarted kubelet kills running pods that no longer fit a total."""
    result = collections.Counter(node_capacity.of_cards(cards, node.metadata.labels, policies))
    tenants = [pod for pod in live if pod.gpu_containers and not pod.released]
    requested: collections.Counter[str] = collections.Counter()
    for pod in tenants:
        requested.update(_requests(pod))
        if not _is_on(pod, cards):  # it takes nothing from the cards that are left
            result.update(_requests(pod))
    floor = node_capacity.advertised(node.status.capacity) if tenants else {}
    return {name: max(result[name], requested[name], floor.get(name, 0)) for name in node_capacity.RESOURCES}


def changes(node: objects.Node, target: Mapping[str, int]) -> dict[str, str | None]:
    """For a merge patch. An empty `target` takes the totals away, so that none is enforced."""
    current = node_capacity.advertised(node.status.capacity)
    differing = (name for name in node_capacity.RESOURCES if current.get(name) != target.get(name))
    return {name: str(target[name]) if name in target else None for name in differing}


def _requests(pod: objects.Pod) -> collections.Counter[str]:
    found: collections.Counter[str] = collections.Counter()
    for container in (*pod.spec.init_containers, *pod.spec.containers):
        found.update(node_capacity.advertised(container.resources.limits))
    return found


def _is_on(pod: objects.Pod, cards: Sequence[records.Card]) -> bool:
    try:
        placement = pod_allocations.placement_of(pod)
    except records.RecordError:
        return False
    uuids = {card.uuid for card in cards}
    return all(share.uuid in uuids for shares in placement.containers.values() for share in shares)
