"""The rules by which Kueue turns each resource that admission reads into memory and compute."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from gpuslice.api import names
from gpuslice.text import units
from policies.api import schema
from webhook import dialects
from webhook.dialects.declarations import Dialect, Role
from webhook.parse.requested_amounts import WHOLE_CARD


class Amount(NamedTuple):
    """Memory has two parts, so that amounts can be compared without knowing the size of a card."""

    memory_bytes: Fraction | int = 0
    memory_percent: Fraction | int = 0
    core: Fraction | int = 0


class Rule(NamedTuple):
    each: Amount  # what one unit of the resource stands for
    multiply_by: str | None = None


_OURS = Dialect(
    "gpuslice",
    {
        names.MEMORY: Role.MEMORY,
        names.MEMORY_PERCENT: Role.MEMORY_PERCENT,
        names.CORE: Role.CORE,
        names.PERCENT: Role.PERCENT,
        names.CARDS: Role.CARDS,
    },
    unit_mib=None,
    cards_stand_alone=True,  # a rule cannot depend on what stands beside it, and too much is the safer error
)


def rules(settings: schema.Settings) -> dict[str, Rule]:
    """By resource. A request in annotations has none, because Kueue reads only resources."""
    readers = dict.fromkeys(_OURS.fields, _OURS) | dict(dialects.enabled(settings).by_resource)
    dropped = dict.fromkeys(names.NODE_RESOURCES, Rule(Amount()))
    return dropped | {name: _rule(dialect, dialect.fields[name]) for name, dialect in readers.items()}


def configuration(settings: schema.Settings, card_mib: int) -> dict[str, Any]:
    """The `resources` section of Kueue's Configuration.

    Resources are dropped by a rule without outputs. `excludeResourcePrefixes` would do that too, but Kueue
    refuses it beside `quotaCheckStrategy: IgnoreUndeclared`.
    """
    found = []
    for name, rule in rules(settings).items():
        if name not in (names.MEMORY, names.CORE):  # Kueue keeps a resource that has no rule
            optional = {"multiplyBy": rule.multiply_by, "outputs": _outputs(rule.each, card_mib)}
            stated = {key: value for key, value in optional.items() if value}
            found.append({"input": name, "strategy": "Replace", **stated})
    return {"resources": {"transformations": found}}


def _rule(dialect: Dialect, role: Role) -> Rule:
    count = dialect.field_for(Role.CARDS) if dialect.per_card else None
    match role:
        case Role.MEMORY:
            return Rule(Amount(memory_bytes=dialect.unit_mib * units.MIB if dialect.unit_mib else 1), count)
        case Role.MEMORY_PERCENT:
            return Rule(Amount(memory_percent=1), count)
        case Role.MEMORY_FRACTION:
            return Rule(Amount(memory_percent=WHOLE_CARD), count)
        case Role.CORE:
            return Rule(Amount(core=1), count)
        case Role.PERCENT:
            return Rule(Amount(memory_percent=1, core=1), count)
        case Role.CARDS if dialect.cards_stand_alone:
            return Rule(Amount(memory_percent=WHOLE_CARD, core=WHOLE_CARD))
        case Role.CARDS | Role.PRIORITY:
            return Rule(Amount())


def _outputs(each: Amount, card_mib: int) -> Mapping[str, str]:
    # Kueue rounds each pod up to a byte, so an exact factor would keep a card's last percent out of a quota.
    size = int(each.memory_bytes + each.memory_percent * card_mib * units.MIB // WHOLE_CARD)
    mib, rest = divmod(size, units.MIB)
    memory = {names.MEMORY: str(size) if rest else units.format_mib(mib)} if size else {}
    return memory | ({names.CORE: str(each.core)} if each.core else {})
