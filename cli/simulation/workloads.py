"""The nodes and pods of a simulation, and the Kubernetes objects that stand for them."""

import functools
from typing import NamedTuple

from gpuslice.api import names, objects, records

CARD = 1000  # amounts of GPU are in thousandths of a card, as in the traces
CARD_MIB = 24 * 1024  # traces give no size, and their pods ask for parts of a card
_SLOTS_PER_CARD = 32


class Machine(NamedTuple):
    name: str
    cpu_milli: int
    memory_mib: int
    cards: int
    model: str


class Shape(NamedTuple):
    """What a pod asks for. The two `card_` amounts are of each of its cards."""

    cpu_milli: int
    memory_mib: int
    cards: int = 0
    card_memory: int = 0
    card_core: int = 0
    models: tuple[str, ...] = ()

    @property
    def gpu(self) -> float:
        return self.cards * (self.card_memory + self.card_core) / 2

    @property
    def ask(self) -> records.Ask:
        """Rounded up, since gpuslice grants whole percents."""
        return records.Ask(memory_percent=-(-self.card_memory // 10), core=-(-self.card_core // 10))

    @property
    def requests(self) -> dict[str, str]:
        return {"cpu": f"{self.cpu_milli}m", "memory": f"{self.memory_mib}Mi"}


class Workload(NamedTuple):
    machines: list[Machine]
    pods: list[Shape]

    @property
    def capacity(self) -> int:
        return CARD * sum(machine.cards for machine in self.machines)


def node(machine: Machine) -> objects.Node:
    cards = tuple(
        records.Card(f"GPU-{machine.name}-{position}", machine.model, CARD_MIB, healthy=True)
        for position in range(machine.cards)
    )
    inventory = {names.INVENTORY: records.encode(records.Inventory(cards))}
    allocatable = {
        "cpu": f"{machine.cpu_milli}m",
        "memory": f"{machine.memory_mib}Mi",
        names.SLOT: str(_SLOTS_PER_CARD * machine.cards),
    }
    return objects.Node(
        objects.Metadata(name=machine.name, uid=machine.name, annotations=inventory),
        status=objects.NodeStatus(allocatable),
    )


def pod(name: str, shape: Shape) -> objects.Pod:
    """The pod as admission leaves it."""
    annotations, spec = _template(shape)
    return objects.Pod(objects.Metadata(name, "default", uid=name, annotations=annotations), spec)


@functools.lru_cache(maxsize=4096)
def _template(shape: Shape) -> tuple[dict[str, str], objects.PodSpec]:
    limits = {names.SLOT: "1"} if shape.cards else {}
    spec = objects.PodSpec([objects.Container("main", objects.Resources(limits, shape.requests))])
    if not shape.cards:
        return {}, spec
    asks = {"main": (shape.ask,) * shape.cards}
    intent = records.Intent(asks, records.Selector(shape.models))
    return {names.INTENT: records.encode(intent)}, spec
