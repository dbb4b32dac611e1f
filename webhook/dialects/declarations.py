"""The terms in which another tool's way of asking is declared."""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from gpuslice.api import records


class Role(enum.Enum):
    """What a field gives. The value is an example for messages."""

    CARDS = "2"
    MEMORY = "4Gi"
    MEMORY_PERCENT = "50"
    MEMORY_FRACTION = "0.5"
    CORE = "30"
    PERCENT = "25"  # of memory and compute at once
    PRIORITY = "1"  # no amount: it is only passed on in a variable


class Dialect(NamedTuple):
    name: str
    fields: Mapping[str, Role]
    unit_mib: int | None = 1  # what a plain number of memory counts; None for bytes

    # For a tool that is asked in pod annotations: the one that names the container, else the first has it.
    container_annotation: str | None = None

    per_card: bool = False  # amounts are for each card, not totals
    cards_stand_alone: bool = False  # the count means whole cards, and goes with no other field
    winner: Role | None = None  # of the two kinds of memory; without one, giving both is refused
    unset_percent: int | None = None  # a memory percent that means "not given"
    default_memory_percent: int = 0  # without one, compute takes as much memory
    all_memory_takes_all_compute: bool = False  # unless compute is given
    whole_cards_take_all_memory: bool = False
    needs_memory: bool = False
    part_needs_both: bool = False  # less than a card needs memory and compute

    one_card_for_the_pod: bool = False
    strategy: records.Strategy | None = None
    choices: Mapping[str, str | None] = {}  # its annotation, and ours that means the same, if any
    allowing_ends_denying: bool = False  # a list of allowed models switches off the excluded ones

    # Beside the agent's facts, these may name `podMemory` and `priority`, which admission fills in.
    variables: tuple[records.Variable, ...] = ()
    variables_in_unit: bool = False  # else in MiB

    models: tuple[str, ...] = ()  # for an alias

    def field_for(self, role: Role) -> str | None:
        return next((name for name, each in self.fields.items() if each is role), None)
