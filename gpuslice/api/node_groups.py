"""The kinds of GPU node that an autoscaler can add. They are stated, since none may exist yet."""

from collections.abc import Mapping
from typing import Annotated

import msgspec

from gpuslice import errors
from gpuslice.api import records
from gpuslice.text import units

FLAG = "--node-groups"


class NodeGroup(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    node_selector: Annotated[dict[str, str], msgspec.Meta(min_length=1)]
    cards: Annotated[int, msgspec.Meta(ge=1, le=records.MAX_CARDS)]
    model: str
    memory: str  # of one card
    level: records.Level = "watched"

    def __post_init__(self) -> None:
        if not 1 <= self.memory_mib <= records.MAX_MIB:
            raise ValueError(f"memory {self.memory!r} is not the size of a card")

    @property
    def memory_mib(self) -> int:
        return units.parse_quantity(self.memory) // units.MIB

    def has(self, labels: Mapping[str, str]) -> bool:
        return self.node_selector.items() <= labels.items()


def parse(text: str) -> tuple[NodeGroup, ...]:
    try:
        return msgspec.json.decode(text, type=tuple[NodeGroup, ...])
    except (msgspec.DecodeError, units.QuantityError) as error:
        example = '{"nodeSelector": {"pool": "a10"}, "cards": 4, "model": "NVIDIA A10", "memory": "23028Mi"}'
        raise errors.UserError(
            f"{FLAG} is not valid: {error}; write a list of groups like {example}"
        ) from error
