"""Defines `Dialect`, which describes the resources and annotations of another GPU sharing tool."""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from gpuslice.api import records


class Role(enum.Enum):
    """What a resource or annotation sets. The value is an example, for error messages."""

    CARDS = "2"
    MEMORY = "4Gi"
    MEMORY_PERCENT = "50"
    MEMORY_FRACTION = "0.5"
    CORE = "30"
    PERCENT = "25"  # of memory and compute at once
    PRIORITY = "1"  # no amount: it is only passed on in a variable


class Dialect(NamedTuple):
    name: str
    fields: Mapping[str, Role]  # its resources, or its annotations if it has a `container_annotation`
    unit_mib: int | None = 1  # the unit of memory that is written as a plain number; None for bytes

    # For a tool that takes requests in annotations: the one that names the container (by default the first).
    container_annotation: str | None = None

    per_card: bool = False  # amounts are for each card, and not for all cards together
    cards_stand_alone: bool = False  # the count means whole cards, and goes with no other field
    winner: Role | None = None  # which counts if both a size and a percent are given; None refuses that
    unset_percent: int | None = None  # a memory percent that means "not given"
    default_memory_percent: int = 0  # if no memory is given; 0 means the same percent as the compute
    all_memory_takes_all_compute: bool = False  # unless compute is given
    all_compute_is_exclusive: bool = False  # no other container may then use the card
    whole_cards_take_all_memory: bool = False  # compute of 100 or 200 means whole cards
    needs_memory: bool = False  # a request without memory is refused
    part_needs_both: bool = False  # less than a card needs memory and compute

    one_card_for_the_pod: bool = False  # the pod's containers share one card
    strategy: records.Strategy | None = None  # how the tool chooses cards
    choices: Mapping[str, str | None] = {}  # its annotation -> ours that means the same, or None
    allowing_ends_denying: bool = False  # a list of allowed models switches off the excluded ones

    # Beside the agent's facts, these may name `podMemory` and `priority`, which admission fills in.
    variables: tuple[records.Variable, ...] = ()
    variables_in_unit: bool = False  # else in MiB

    models: tuple[str, ...] = ()  # the card models that an alias stands for
    scheduler: str | None = None  # its scheduler's name, if that has no other work and goes with the tool

    def field_for(self, role: Role) -> str | None:
        return next((name for name, its_role in self.fields.items() if its_role is role), None)
