"""Which cards the cluster has, to warn of a request that would wait for ever."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpuslice.api import names, objects, records, selection
from gpuslice.text import spelling, units
from policies.api import policy_set, schema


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
    def __init__(self, text: str, labels: Mapping[str, str]) -> None:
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


class Catalog:
    """Mirrors the nodes. Only one thread may call `put` and `remove`."""

    def __init__(self) -> None:
        self._by_node: dict[str, _Node] = {}
        self._uids: dict[str, str] = {}  # by name
        self._version = 0
        self._last: tuple[object, set[_Layout]] = (None, set())  # replaced whole, so readers need no lock

    def put(self, node: objects.Object) -> None:
        source = (node.metadata.annotations.get(names.INVENTORY, ""), node.metadata.labels)
        known = self._by_node.get(node.metadata.uid)
        if known and known.source == source:
            return
        try:
            self._by_node[node.metadata.uid] = _Node(*source)
        except records.RecordError:
            self.remove(node)
            return
        self._uids[node.metadata.name] = node.metadata.uid
        self._version += 1

    def remove(self, node: objects.Object) -> None:
        if self._by_node.pop(node.metadata.uid, None):
            self._version += 1
            if self._uids.get(node.metadata.name) == node.metadata.uid:
                del self._uids[node.metadata.name]

    def inventory(self, node: str) -> records.Inventory | None:
        known = self._by_node.get(self._uids.get(node, ""))
        return known.inventory if known else None

    def warnings(
        self,
        intent: records.Intent,
        required: records.Selector,
        policies: policy_set.PolicySet = _NO_POLICIES,
    ) -> Iterator[str]:
        """Nothing while no card is known: an autoscaler may yet bring the first node."""
        layouts = self._layouts(policies)
        if not any(layouts):
            return
        for container, asks in intent.containers.items():
            ask = max(asks, key=lambda each: each.memory_mib)
            if problem := _problem(layouts, ask, len(asks), (intent.select, required, ask.select)):
                yield f"container {spelling.quote(container)} will wait: {problem}"

    def over_limit(
        self,
        intent: records.Intent,
        policy: schema.PlacementPolicy,
        reserve_mib: int = 0,
        policies: policy_set.PolicySet = _NO_POLICIES,
    ) -> Iterator[str]:
        """Percents that pass the memory limit on every card, less its reserve and a further `reserve_mib`."""
        limit = policy.limits.memory
        if limit is None:
            return
        for container, asks in intent.containers.items():
            allowed = _allowed(
                self._layouts(policies), (intent.select, policy.require.selector, asks[0].select)
            )
            if not allowed or not asks[0].memory_percent:
                continue
            smallest = min(allowed)
            least = sum((smallest.memory_mib - reserve_mib) * ask.memory_percent // 100 for ask in asks)
            if least > limit:
                yield (
                    f"container {spelling.quote(container)} will wait: its percent is "
                    f"{units.format_mib(least)} even on {smallest.model}, and policy {policy.name!r} allows "
                    f"{units.format_mib(limit)}; ask for less, or with {names.MEMORY}"
                )

    def _layouts(self, policies: policy_set.PolicySet) -> set[_Layout]:
        reserves = [each for each in policies.cards if each.reserve is not None]
        key, (known, layouts) = (self._version, reserves), self._last
        if key != known:
            that_matter = policy_set.PolicySet(reserves)  # so that other edits recount no node
            layouts = {node.layout(that_matter) for node in self._by_node.copy().values()}
            self._last = (key, layouts)
        return layouts


def _allowed(layouts: set[_Layout], selectors: tuple[records.Selector, ...]) -> set[_Kind]:
    return {
        kind
        for kind in {kind for layout in layouts for kind in layout}
        if all(
            selection.accepts_model(each, kind.model) and selection.accepts_size(each, kind.memory_mib)
            for each in selectors
        )
    }


def _problem(
    layouts: set[_Layout], ask: records.Ask, count: int, selectors: tuple[records.Selector, ...]
) -> str | None:
    kinds = {kind for layout in layouts for kind in layout}
    allowed = _allowed(layouts, selectors)
    if not allowed:
        sized = any(each.min_memory_mib or each.max_memory_mib for each in selectors)
        models = ", ".join(
            sorted({f"{kind.model} with {kind.size}" if sized else kind.model for kind in kinds})
        )
        return f"no card is of a model{' and size' * sized} that it may use; the cluster has {models}"
    largest = max(allowed)
    if ask.memory_mib > largest.memory_mib:
        which = "card" if allowed == kinds else "card that it may use"
        return (
            f"it needs {units.format_mib(ask.memory_mib)} on one card, and the largest {which} is "
            f"{largest.model} with {largest.size}"
        )
    most = max(sum(kind in allowed for kind in layout) for layout in layouts) if count > 1 else 1
    return (
        f"it needs {count} cards, and no node has more than {most} that it may use" if count > most else None
    )
