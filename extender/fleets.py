"""Every card of the cluster as arrays, so that one pass answers for thousands of nodes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuslice import holdings, reasons, records, selection

Floats = NDArray[np.float64]  # amounts are whole numbers, which these hold exactly
Flags = NDArray[np.bool_]
Indexes = NDArray[np.intp]

UNKNOWN_NODE = 0  # a row without cards, which stands for every name that the fleet does not have


class CardState(NamedTuple):
    card: records.Card
    limit: holdings.Load
    used: holdings.Load


class NodeState(NamedTuple):
    cards: tuple[CardState, ...] = ()
    fault: reasons.Reason | None = reasons.Reason.NO_AGENT


class View:
    """Some nodes' cards. Each array is indexed by card, then node; absent cards have size 0."""

    FIELDS = 10

    def __init__(self, fleet: "Fleet", table: Floats) -> None:
        self._fleet = fleet
        self._model, self._uuid, self.size_mib = table[:3]
        self.open: Flags = table[3] > 0
        self.limit: Floats = table[4:7]  # memory, core and containers, as in `holdings.Load`
        self.free: Floats = table[7:10]

    def accepted_by(self, selectors: Sequence[records.Selector]) -> Flags:
        accepted: Flags = self.size_mib > 0
        for selector in selectors:
            if selector.models or selector.exclude_models:
                by_model = np.array(
                    [selection.accepts_model(selector, model) for model in self._fleet.models]
                )
                accepted &= by_model[self._model.astype(np.intp)]
            if selector.uuids:
                accepted &= self._among(selector.uuids)
            if selector.exclude_uuids:
                accepted &= ~self._among(selector.exclude_uuids)
        return accepted

    def memory_for(self, ask: records.Ask) -> Floats:
        """The MiB that an ask comes to on each card."""
        if ask.memory_mib:
            return np.full(self.size_mib.shape, float(ask.memory_mib))
        memory_mib: Floats = np.maximum(np.floor(self.size_mib * ask.memory_percent / 100), 1)
        return memory_mib

    def _among(self, uuids: Sequence[str]) -> Flags:
        return np.isin(self._uuid, [self._fleet.uuids.get(selection.uuid_key(uuid), -1) for uuid in uuids])


class Fleet:
    def __init__(self) -> None:
        self.nodes = [NodeState()]
        self.names = [""]
        self.models = {"": 0}
        self.uuids: dict[str, int] = {}
        self._rows: dict[str, int] = {}
        self._spare_rows: list[int] = []
        self._table: Floats = np.zeros((View.FIELDS, 1, 16))

    def rows(self, names: Sequence[str]) -> Indexes:
        return np.array([self._rows.get(name, UNKNOWN_NODE) for name in names], dtype=np.intp)

    def node(self, name: str) -> NodeState:
        return self.nodes[self._rows.get(name, UNKNOWN_NODE)]

    def view(self, rows: Indexes) -> View:
        return View(self, self._table.take(rows, axis=2))

    def put(self, name: str, node: NodeState) -> None:
        row = self._rows.get(name) or self._new_row(name)
        self.nodes[row] = node
        _, cards, rows = self._table.shape
        if len(node.cards) > cards or row >= rows:
            more = ((0, 0), (0, max(len(node.cards) - cards, 0)), (0, rows if row >= rows else 0))
            self._table = np.pad(self._table, more)
        self._table[:, :, row] = 0
        if node.cards:
            fields = [self._fields(each, usable=node.fault is None) for each in node.cards]
            self._table[:, : len(fields), row] = np.array(fields).T

    def remove(self, name: str) -> None:
        if name in self._rows:
            self.put(name, NodeState())
            self._spare_rows.append(self._rows.pop(name))

    def _new_row(self, name: str) -> int:
        if not self._spare_rows:
            self._spare_rows.append(len(self.nodes))
            self.nodes.append(NodeState())
            self.names.append("")
        row = self._rows[name] = self._spare_rows.pop()
        self.names[row] = name
        return row

    def _fields(self, state: CardState, *, usable: bool) -> tuple[int, ...]:
        card, limit, used = state
        return (
            self.models.setdefault(card.model, len(self.models)),
            self.uuids.setdefault(selection.uuid_key(card.uuid), len(self.uuids)),
            card.memory_mib,
            usable and card.healthy,
            *limit,
            *(most - taken for most, taken in zip(limit, used, strict=True)),
        )
