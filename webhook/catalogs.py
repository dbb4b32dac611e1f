"""Which cards the cluster has, to warn of a request that would wait for ever."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from gpuslice import names, objects, records, selection, spelling, units
from policies import schema


class _Kind(NamedTuple):
    memory_mib: int
    model: str


class Catalog:
    """Mirrors the nodes. Only one thread may call `put` and `remove`."""

    def __init__(self) -> None:
        self._by_node: dict[str, tuple[str, tuple[_Kind, ...]]] = {}
        self._uids: dict[str, str] = {}  # by name
        self._counts: collections.Counter[tuple[_Kind, ...]] = collections.Counter()
        self._layouts: tuple[tuple[_Kind, ...], ...] = ()  # replaced whole, so that readers need no lock

    def put(self, node: objects.Object) -> None:
        text = node.metadata.annotations.get(names.INVENTORY, "")
        known = self._by_node.get(node.metadata.uid)
        if known and known[0] == text:
            return
        self.remove(node)
        try:
            cards = records.decode(records.Inventory, text).cards
        except records.RecordError:
            return
        layout = tuple(sorted(_Kind(card.memory_mib, card.model) for card in cards))
        self._by_node[node.metadata.uid] = (text, layout)
        self._uids[node.metadata.name] = node.metadata.uid
        self._count(layout, 1)

    def remove(self, node: objects.Object) -> None:
        if known := self._by_node.pop(node.metadata.uid, None):
            self._count(known[1], -1)
            if self._uids.get(node.metadata.name) == node.metadata.uid:
                del self._uids[node.metadata.name]

    def inventory(self, node: str) -> records.Inventory | None:
        known = self._by_node.get(self._uids.get(node, ""))
        return records.decode(records.Inventory, known[0]) if known else None

    def warnings(self, intent: records.Intent, required: records.Selector) -> Iterator[str]:
        """Nothing while no card is known: an autoscaler may yet bring the first node."""
        if not any(self._layouts):
            return
        for container, asks in intent.containers.items():
            ask = max(asks, key=lambda each: each.memory_mib)
            if problem := self._problem(ask, len(asks), (intent.select, required, ask.select)):
                yield f"container {spelling.quote(container)} will wait: {problem}"

    def over_limit(
        self, intent: records.Intent, policy: schema.PlacementPolicy, reserve_mib: int
    ) -> Iterator[str]:
        """Percents that pass the memory limit on every card, even with `reserve_mib` taken off it."""
        limit = policy.limits.memory
        if limit is None:
            return
        for container, asks in intent.containers.items():
            allowed = self._allowed((intent.select, policy.require.selector, asks[0].select))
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

    def _allowed(self, selectors: tuple[records.Selector, ...]) -> set[_Kind]:
        return {
            kind
            for kind in {kind for layout in self._layouts for kind in layout}
            if all(
                selection.accepts_model(each, kind.model) and selection.accepts_size(each, kind.memory_mib)
                for each in selectors
            )
        }

    def _count(self, layout: tuple[_Kind, ...], change: int) -> None:
        self._counts[layout] += change
        self._counts = +self._counts
        self._layouts = tuple(self._counts)

    def _problem(self, ask: records.Ask, count: int, selectors: tuple[records.Selector, ...]) -> str | None:
        layouts = self._layouts
        kinds = {kind for layout in layouts for kind in layout}
        allowed = self._allowed(selectors)
        if not allowed:
            models = ", ".join(sorted({kind.model for kind in kinds}))
            sized = any(each.min_memory_mib or each.max_memory_mib for each in selectors)
            return f"no card is of a model{' and size' * sized} that it may use; the cluster has {models}"
        largest = max(allowed)
        if ask.memory_mib > largest.memory_mib:
            which = "card" if allowed == kinds else "card that it may use"
            return (
                f"it needs {units.format_mib(ask.memory_mib)} on one card, and the largest {which} is "
                f"{largest.model} with {units.format_mib(largest.memory_mib)}"
            )
        most = max(sum(kind in allowed for kind in layout) for layout in layouts) if count > 1 else 1
        return (
            f"it needs {count} cards, and no node has more than {most} that it may use"
            if count > most
            else None
        )
