"""What each command takes from an overview."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from cli.cluster import model
from cli.get import node_table, pod_table, top_table
from cli.printers import cells, table
from gpuslice.api import selection


class Wanted(NamedTuple):
    names: Sequence[str] = ()
    namespace: str = ""  # empty for all
    labelled: bool = False  # a label selector has narrowed the overview


class Choice(NamedTuple):
    items: Sequence[model.Shown]  # for JSON and YAML
    table: Callable[[cells.Look], table.Table]
    absent: Sequence[str]  # of the names asked for
    known: bool  # if not, a name is absent only for a lack of rights


def nodes(overview: model.Overview, wanted: Wanted) -> Choice:
    chosen = [node for node in overview.nodes if not wanted.names or node.name in wanted.names]
    pods = [pod for pod in overview.pods if not wanted.names or pod.node in wanted.names]
    if wanted.labelled and not overview.nodes_known:
        pods = []  # which nodes have the labels is unknown
    seen = [node.name for node in chosen] if overview.nodes_known else [pod.node for pod in pods]
    narrowed = msgspec.structs.replace(overview, nodes=chosen, pods=pods)
    return Choice(
        chosen, functools.partial(node_table.make, narrowed), _absent(wanted, seen), overview.nodes_known
    )


def pods(overview: model.Overview, wanted: Wanted, *, node: str = "", card: str = "") -> Choice:
    """`card` is an index or a UUID."""

    key, cards = selection.uuid_key(card), (its for one in overview.nodes for its in one.cards)
    keys = {key, *(selection.uuid_key(its.uuid) for its in cards if selection.uuid_key(its.parent) == key)}

    def is_there(share: model.Tenant) -> bool:
        return card == str(share.index) or selection.uuid_key(share.uuid) in keys

    chosen = [
        pod
        for pod in _pods(overview, wanted)
        if node in ("", pod.node) and (not card or any(map(is_there, pod.shares)))
    ]
    make = functools.partial(pod_table.make, msgspec.structs.replace(overview, pods=chosen))
    return Choice(chosen, make, _absent(wanted, _all_names(chosen)), overview.pods_known)


def top_nodes(overview: model.Overview, wanted: Wanted) -> Choice:
    chosen = [node for node in overview.nodes if not wanted.names or node.name in wanted.names]
    chosen = top_table.heaviest_nodes_first(chosen)
    absent = _absent(wanted, (node.name for node in chosen))
    return Choice(chosen, functools.partial(top_table.of_nodes, chosen), absent, overview.nodes_known)


def top_pods(overview: model.Overview, wanted: Wanted) -> Choice:
    chosen = _pods(overview, wanted)
    shares = [share for pod in chosen for share in pod.shares]
    keys, held = {(pod.namespace, pod.name) for pod in chosen}, {share.uuid for share in shares}

    def belongs(stray: model.Tenant) -> bool:
        if wanted.labelled:
            return (stray.namespace, stray.pod) in keys
        if wanted.names:
            return stray.pod in wanted.names and wanted.namespace in ("", stray.namespace)
        # Processes of no pod matter to those who share their card.
        return wanted.namespace in ("", stray.namespace) or (not stray.pod and stray.uuid in held)

    strays = [
        stray for node in overview.nodes for card in node.cards for stray in card.strays if belongs(stray)
    ]
    tenants = top_table.heaviest_first([*shares, *strays])
    absent = _absent(wanted, [*_all_names(chosen), *(stray.pod for stray in strays)])
    return Choice(tenants, functools.partial(top_table.of_tenants, tenants), absent, overview.pods_known)


def idle_shares(overview: model.Overview, wanted: Wanted, *, seconds: int) -> Choice:
    """The largest first."""
    chosen, latest = _pods(overview, wanted), time.time() - seconds
    shares = [share for pod in chosen for share in pod.shares]
    idle = [share for share in shares if share.idle_since and share.idle_since <= latest]
    idle.sort(key=lambda share: -share.granted_mib)
    unmeasured = sum(share.used_core is None and not share.init for share in shares)
    make = functools.partial(top_table.of_idle, idle, unmeasured)
    return Choice(idle, make, _absent(wanted, _all_names(chosen)), overview.pods_known)


def _pods(overview: model.Overview, wanted: Wanted) -> list[model.Pod]:
    names = set(wanted.names)
    return [pod for pod in overview.pods if not names or not names.isdisjoint(_all_names([pod]))]


def _all_names(pods: Iterable[model.Pod]) -> Iterator[str]:
    """A target and its attach pods are found by one another's names."""
    for pod in pods:
        yield pod.name
        if pod.target:
            yield pod.target
        for share in pod.shares:
            yield from share.holders


def _absent(wanted: Wanted, seen: Iterable[str]) -> list[str]:
    return sorted(set(wanted.names).difference(seen))
