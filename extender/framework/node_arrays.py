"""Every card of the cluster as arrays, so that one pass answers for thousands of nodes."""

import collections
import copy
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuslice.api import pod_allocations, reasons, records, selection

Floats = NDArray[np.float64]  # amounts are whole numbers, which these hold exactly
Flags = NDArray[np.bool_]
Indexes = NDArray[np.intp]

UNKNOWN_NODE = 0  # a row without cards, which stands for every name that the fleet does not have
SEVERAL_OWNERS = "*"
_UNLINKED = -1

# The first axis of `View.limit` and `View.free`, in the order of a `pod_allocations.CardAmount`
MEMORY, CORE, CONTAINERS = range(3)
MEMORY_AND_CORE = slice(MEMORY, CORE + 1)
# The first axis of the table, whose others are the card and the node
_UUID, _KIND, _OWNER, _SIZE, _NVLINK, _NUMA, _OPEN, _WITHDRAWN = range(8)
_LIMIT, _FREE = slice(8, 11), slice(11, 14)


class Kind(NamedTuple):
    """Cards of one kind are alike while they are empty."""

    model: str = ""
    size_mib: int = 0  # what is left after the reserve: the most that one share can be
    limit_mib: int = 0
    limit_core: int = 0
    levels: tuple[str, ...] = ()
    by_variable: bool = False
    part: float = 1  # of a physical card

    def suits(self, selector: records.Selector) -> bool:
        return (
            selection.accepts_model(selector, self.model)
            and selection.accepts_size(selector, self.size_mib)
            and records.has_level(self.levels, selector.level)
            and self.by_variable >= selector.by_variable
        )


class CardState(NamedTuple):
    card: records.Card
    size_mib: int
    limit: pod_allocations.CardAmount
    used: pod_allocations.CardAmount
    withdrawn: bool = False
    owner: str = ""  # the namespace that the card is kept to for now


class NodeState(NamedTuple):
    cards: tuple[CardState, ...] = ()
    fault: reasons.Reason | None = reasons.Reason.NO_AGENT
    host: pod_allocations.HostAmount = pod_allocations.HostAmount()  # what is free


class View:
    """Some nodes' cards. Each array is indexed by card, then node; absent cards have size 0."""

    FIELDS = _FREE.stop

    def __init__(self, fleet: "Fleet", table: Floats, host: Floats) -> None:
        self._fleet = fleet
        self.host = host  # free CPU and host memory, by node
        self._uuid, self._owner, self._withdrawn = table[_UUID], table[_OWNER], table[_WITHDRAWN]
        self.kind: Indexes = table[_KIND].astype(np.intp)
        self.size_mib, self.nvlink, self.numa = table[_SIZE], table[_NVLINK], table[_NUMA]
        self.open: Flags = table[_OPEN] > 0  # healthy, not withdrawn, and on a node without a fault
        self.limit: Floats = table[_LIMIT]
        self.free: Floats = table[_FREE]
        self._cells: list[tuple[Floats, Indexes]] = []

    @property
    def withdrawn(self) -> Flags:
        withdrawn: Flags = self._withdrawn > 0
        return withdrawn

    @property
    def linked(self) -> bool:
        """Whether any card of the fleet has reported its links."""
        return self._fleet.linked

    def accepted_by(self, selectors: Sequence[records.Selector]) -> Flags:
        accepted: Flags = self.size_mib > 0
        for selector in selectors:
            sized = selector.min_memory_mib or selector.max_memory_mib
            if selector.models or selector.exclude_models or sized or selector.level or selector.by_variable:
                accepted &= self._fleet.kinds_accepted_by(selector)[self.kind]
            if selector.uuids:
                accepted &= self._among(selector.uuids)
            if selector.exclude_uuids:
                accepted &= ~self._among(selector.exclude_uuids)
        return accepted

    def admits(self, namespace: str) -> Flags:
        admitted: Flags = (self._owner == 0) | (self._owner == self._fleet.owners.get(namespace, 0))
        return admitted

    def memory_for(self, ask: records.Ask) -> Floats:
        """The MiB that an ask comes to on each card."""
        if ask.memory_mib:
            return np.full(self.size_mib.shape, float(ask.memory_mib))
        memory_mib: Floats = np.maximum(np.floor(self.size_mib * ask.memory_percent / 100), 1)
        return memory_mib

    def cell(self, free: Floats) -> Indexes:
        """Free memory and compute in whole percents, as one index into a table of 101 by 101."""
        for known, cells in self._cells:
            if known is free:
                return cells
        left, limit = np.maximum(free[MEMORY_AND_CORE], 0), np.maximum(self.limit[MEMORY_AND_CORE], 1)
        memory, core = (left * 100 / limit).astype(np.intp)
        found: Indexes = (memory * 101 + core) * (self.open & (free[CONTAINERS] > 0))
        self._cells = [*self._cells[-2:], (free, found)]
        return found

    def count_in(self, uuids: Sequence[str]) -> Floats:
        """How often each card is named."""
        counts, found = collections.Counter(uuids), np.zeros(self.size_mib.shape)
        for count in set(counts.values()):
            found += count * self._among([uuid for uuid in counts if counts[uuid] == count])
        return found

    def _among(self, uuids: Sequence[str]) -> Flags:
        if instances := self._fleet.instances:
            uuids = [part for uuid in uuids for part in instances.get(selection.uuid_key(uuid), [uuid])]
        return np.isin(self._uuid, [self._fleet.uuids.get(selection.uuid_key(uuid), -1) for uuid in uuids])


class Fleet:
    """A row for each node. Callers look rows up by name, and read some of them as a `View`."""

    def __init__(self) -> None:
        self.nodes = [NodeState()]
        self.names = [""]
        self.kinds = {Kind(): 0}
        self.uuids: dict[str, int] = {}
        self.owners = {"": 0}
        self.card_count = 0
        self.instances: dict[str, tuple[str, ...]] = {}  # the UUIDs of each card's, by the key of its own
        self.parts: collections.Counter[float] = collections.Counter()  # of the MIG instances there now
        self.sizes: collections.Counter[int] = collections.Counter()  # of the cards that are there now
        self.linked = False
        self.version = 1
        self.changed: Indexes = np.ones(16, dtype=np.intp)  # by row: the version of its last change
        self._likeness: Indexes = np.zeros(16, dtype=np.intp)  # equal where nodes differ only in UUIDs
        self._serial = itertools.count(1)
        self._rows: dict[str, int] = {}
        self._spare_rows: list[int] = []
        self._table: Floats = np.zeros((View.FIELDS, 1, 16))
        self._host: Floats = np.zeros((2, 16))

    def copy(self) -> "Fleet":
        twin = copy.copy(self)
        vars(twin).update(
            {name: value.copy() for name, value in vars(self).items() if hasattr(value, "copy")}
        )
        return twin

    @property
    def physical_cards(self) -> float:
        return self.card_count - sum((1 - part) * count for part, count in self.parts.items())

    def rows(self, names: Sequence[str]) -> Indexes:
        return np.fromiter(map(self._rows.get, names, itertools.repeat(UNKNOWN_NODE)), np.intp, len(names))

    def node(self, name: str) -> NodeState:
        return self.nodes[self._rows.get(name, UNKNOWN_NODE)]

    def view(self, rows: Indexes) -> View:
        return View(self, self._table.take(rows, axis=2), self._host.take(rows, axis=1))

    def unlike(self, rows: Indexes) -> tuple[Indexes, Indexes]:
        """One row of each group of nodes that differ only in UUIDs, and by row, the number of its group."""
        _, first, group = np.unique(self._likeness[rows], return_index=True, return_inverse=True)
        return rows[first], group

    def free_host(self) -> Floats:
        """Free CPU and host memory, by row. Only kube-scheduler refuses a node for these."""
        return self._host[:, : len(self.nodes)]

    def has_host(self, amount: pod_allocations.HostAmount) -> Flags:
        """By row: whether that much CPU and host memory is free."""
        cpu, memory = self.free_host()
        roomy: Flags = (cpu >= amount.cpu_milli) & (memory >= amount.memory_mib)
        roomy[UNKNOWN_NODE] = False
        return roomy

    def has_cards(self, rows: Indexes) -> Flags:
        has_cards: Flags = self._table[_KIND, 0].take(rows) > 0
        return has_cards

    def cards_by_kind(self) -> Floats:
        counts = np.bincount(self._table[_KIND].astype(np.intp).ravel(), minlength=len(self.kinds)).astype(
            float
        )
        counts[0] = 0
        return counts

    def kinds_accepted_by(self, selector: records.Selector) -> Flags:
        return np.array([kind.suits(selector) for kind in self.kinds])

    def put(self, name: str, node: NodeState) -> None:
        row = self._rows.get(name) or self._new_row(name)
        self._grow(len(node.cards), row + 1)
        old_cards = self.nodes[row].cards
        for gone in {state.card.uuid for state in old_cards} - {state.card.uuid for state in node.cards}:
            self._forget(gone, row)
        self.card_count += len(node.cards) - len(old_cards)
        before, after = ([state.size_mib for state in cards] for cards in (old_cards, node.cards))
        if before != after:
            self.sizes.update(after)
            self.sizes -= collections.Counter(before)
        if self.parts or any(state.card.mig for state in node.cards):
            self._count_instances(old_cards, node.cards)
        self.nodes[row] = node
        self.version += 1
        self.changed[row] = self.version
        self._host[:, row] = node.host
        self._table[:, :, row] = 0
        if node.cards:
            fields = [self._fields(state, usable=node.fault is None) for state in node.cards]
            self._table[:, : len(fields), row] = np.array(fields).T
        self._likeness[row] = hash((self._table[_UUID + 1 :, :, row].tobytes(), node.host))

    def remove(self, name: str) -> None:
        if name in self._rows:
            self.put(name, NodeState())
            self._spare_rows.append(self._rows.pop(name))

    def _count_instances(self, old: Sequence[CardState], new: Sequence[CardState]) -> None:
        for card in (state.card for state in old):
            if card.mig:
                self.parts -= collections.Counter([card.part])
                self.instances.pop(selection.uuid_key(card.mig.parent), None)
        for card in (state.card for state in new):
            if card.mig:
                self.parts[card.part] += 1
                key = selection.uuid_key(card.mig.parent)
                self.instances[key] = (*self.instances.get(key, ()), card.uuid)

    def _forget(self, uuid: str, row: int) -> None:
        """Keeps the UUIDs from piling up as nodes come and go. A card may have moved to another node."""
        key = selection.uuid_key(uuid)
        if set(np.nonzero(self._table[_UUID] == self.uuids.get(key, -1))[1].tolist()) <= {row}:
            self.uuids.pop(key, None)

    def _grow(self, cards: int, rows: int) -> None:
        more_cards = max(cards - self._table.shape[1], 0)
        more_rows = max(self.changed.size // 4, 16) if rows > self.changed.size else 0
        if more_cards or more_rows:
            self._table = np.pad(self._table, ((0, 0), (0, more_cards), (0, more_rows)))
            self._host = np.pad(self._host, ((0, 0), (0, more_rows)))
            self._likeness = np.pad(self._likeness, (0, more_rows))
            self.changed = np.pad(self.changed, (0, more_rows), constant_values=1)

    def _new_row(self, name: str) -> int:
        if not self._spare_rows:
            self._spare_rows.append(len(self.nodes))
            self.nodes.append(NodeState())
            self.names.append("")
        row = self._rows[name] = self._spare_rows.pop()
        self.names[row] = name
        return row

    def _fields(self, state: CardState, *, usable: bool) -> list[int]:
        card, size_mib, limit, used, withdrawn, owner = state
        self.linked |= card.nvlink is not None or card.numa is not None
        kind = Kind(
            card.model, size_mib, limit.memory_mib, limit.core, card.levels, card.by_variable, card.part
        )
        fields = [0] * View.FIELDS
        fields[_UUID] = self.uuids.setdefault(selection.uuid_key(card.uuid), next(self._serial))
        fields[_KIND] = self.kinds.setdefault(kind, len(self.kinds))
        fields[_OWNER] = self.owners.setdefault(owner, len(self.owners))
        fields[_SIZE] = size_mib
        fields[_NVLINK] = _UNLINKED if card.nvlink is None else card.nvlink
        fields[_NUMA] = _UNLINKED if card.numa is None else card.numa
        fields[_OPEN] = usable and card.healthy and not withdrawn
        fields[_WITHDRAWN] = withdrawn
        fields[_LIMIT] = limit
        fields[_FREE] = map(int.__sub__, limit, used)
        return fields
