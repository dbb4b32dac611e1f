"""Caches the cards of every node, to warn of a request that no card could ever satisfy."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuslice.api import names, objects, records, selection
from gpuslice.text import spelling, units
from policies.api import policy_set, schema
from webhook.parse import other_tools


class _Kind(NamedTuple):
    memory_mib: int  # less the reserve, which is the size that the extender goes by
    model: str
    reserved: bool

    @property
    def size(self) -> str:
        return units.format_mib(self.memory_mib) + " after its reserve" * self.reserved


_Layout = tuple[_Kind, ...]
_NO_POLICIES = policy_set.PolicySet()


class _Node:
    def __init__(self, uid: str, text: str, labels: Mapping[str, str]) -> None:
        self.uid = uid
        self.source = (text, labels)
        self.inventory = records.decode(records.Inventory, text)
        self._last: tuple[object, _Layout] = (None, ())  # one value, for threads

    def layout(self, policies: policy_set.PolicySet) -> _Layout:
        known, layout = self._last
        if known != policies.cards:
            kinds = (
                _Kind(max(card.memory_mib - reserve, 0), card.model, reserve > 0)
                for card in self.inventory.cards
                for reserve in [policies.rules_for(self.source[1], card).reserve_mib]
            )
            layout = tuple(sorted(kinds))
            self._last = (policies.cards, layout)
        return layout


class CardCache:
    """Handles the node informer's events. Only one thread may call `put` and `remove`."""

    def __init__(self) -> None:
        self._by_node: dict[str, _Node] = {}  # by name
        self._signs: dict[str, frozenset[str]] = {}  # by node UID: of the other tools that serve it
        self._version = 0
        self._last: tuple[object, set[_Layout]] = (None, set())  # replaced whole, so readers need no lock

    def put(self, node: objects.Object) -> None:
        name, uid = node.metadata.name, node.metadata.uid
        if isinstance(node, objects.Node):
            allocatable = [resource for resource, amount in node.status.allocatable.items() if amount != "0"]
            self._signs[uid] = other_tools.signs(node.metadata.annotations, allocatable)
        source = (node.metadata.annotations.get(names.INVENTORY, ""), node.metadata.labels)
        if (known := self._by_node.get(name)) and (known.uid, known.source) == (uid, source):
            return
        try:
            self._by_node[name] = _Node(uid, *source)
        except records.RecordError:
            if not self._by_node.pop(name, None):
                return
        self._version += 1

    def remove(self, node: objects.Object) -> None:
        """A node that was created again under the same name may have been put already."""
        self._signs.pop(node.metadata.uid, None)
        if (known := self._by_node.get(node.metadata.name)) and known.uid == node.metadata.uid:
            del self._by_node[node.metadata.name]
            self._version += 1

    def inventory(self, node: str) -> records.Inventory | None:
        known = self._by_node.get(node)
        return known.inventory if known else None

    def has_cards(self) -> bool:
        return any(node.inventory.cards for node in self._by_node.copy().values())

    def signs_of_other_tools(self) -> frozenset[str]:
        return frozenset().union(*self._signs.copy().values())

    def uuids(self) -> list[str]:
        return [uuid for node in self._by_node.copy().values() for uuid in node.inventory.uuids]

    def all_by_variable(self) -> bool:
        """Whether there are cards, and NVIDIA's variable alone gives a container any of them."""
        nodes = self._by_node.copy().values()
        return {card.by_variable for node in nodes for card in node.inventory.cards} == {True}

    def largest_mib(self, selectors: Sequence[records.Selector], policies: policy_set.PolicySet) -> int:
        return max(
            (kind.memory_mib for kind in _allowed(self._layouts(policies), tuple(selectors))), default=0
        )

    def warnings(
        self,
        intent: records.Intent,
        required: records.Selector,
        policies: policy_set.PolicySet = _NO_POLICIES,
    ) -> Iterator[str]:
        """Gives none while no card is known, since an autoscaler may yet bring the first node."""
        layouts = self._layouts(policies)
        if not any(layouts):
            return
        for container, asks in intent.containers.items():
            ask = max(asks, key=lambda request: request.memory_mib)
            physical = records.Selector(exclude_models=(records.MIG,) * (len(asks) > 1))
            if problem := _problem(layouts, ask, len(asks), (intent.select, required, ask.select, physical)):
                yield f"container {spelling.quote(container)} will wait: {problem}"

    def over_limit(
        self,
        intent: records.Intent,
        policy: schema.PlacementPolicy,
        reserve_mib: int = 0,
        policies: policy_set.PolicySet = _NO_POLICIES,
    ) -> Iterator[str]:
        """Warns of a percent that is over the memory limit on every card, after `reserve_mib` more."""
        limit = policy.limits.memory
        if limit is None:
            return
        for container, asks in intent.containers.items():
            selectors = (intent.select, policy.require.selector, asks[0].select)
            allowed = _allowed(self._layouts(policies), selectors)
            if not allowed or not asks[0].memory_percent:
                continue
            smallest = min(allowed)
            least = sum((smallest.memory_mib - reserve_mib) * ask.memory_percent // 100 for ask in asks)
            if least > limit:
                yield (
                    f"container {spelling.quote(container)} will wait: its percent of memory comes to "
                    f"{units.format_mib(least)} even on {smallest.model}, and policy {policy.name!r} allows "
                    f"{units.format_mib(limit)}; request less, or give a size with {names.MEMORY}"
                )

    def _layouts(self, policies: policy_set.PolicySet) -> set[_Layout]:
        reserves = [policy for policy in policies.cards if policy.reserve is not None]
        key, (known, layouts) = (self._version, reserves), self._last
        if key != known:
            that_matter = policy_set.PolicySet(reserves)  # so that other edits recount no node
            layouts = {node.layout(that_matter) for node in self._by_node.copy().values()}
            self._last = (key, layouts)
        return layouts


def _allowed(layouts: set[_Layout], selectors: tuple[records.Selector, ...]) -> set[_Kind]:
    kinds = {kind for layout in layouts for kind in layout}
    for selector in selectors:
        kinds = {kind for kind in kinds if selection.accepts_model(selector, kind.model)}
        kinds = {kind for kind in kinds if selection.accepts_size(selector, kind.memory_mib)}
    return kinds


def _problem(
    layouts: set[_Layout], ask: records.Ask, count: int, selectors: tuple[records.Selector, ...]
) -> str | None:
    kinds = {kind for layout in layouts for kind in layout}
    allowed = _allowed(layouts, selectors)
    if not allowed:
        sized = any(selector.min_memory_mib or selector.max_memory_mib for selector in selectors)
        models = sorted({f"{kind.model} with {kind.size}" if sized else kind.model for kind in kinds})
        return (
            f"no card is of a model{' and size' * sized} that it may use; the cluster has {', '.join(models)}"
        )
    largest = max(allowed)
    if ask.memory_mib > largest.memory_mib:
        which = "card" if allowed == kinds else "card that it may use"
        return (
            f"it needs {units.format_mib(ask.memory_mib)} on one card, and the largest {which} is "
            f"{largest.model} with {largest.size}"
        )
    most = max(sum(kind in allowed for kind in layout) for layout in layouts) if count > 1 else 1
    if count > most:
        return f"it needs {count} cards, and no node has more than {most} that it may use"
    return None
