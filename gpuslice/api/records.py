"""The records that the components exchange: intent, placement, inventory, nomination and others.

Each is versioned JSON in an annotation and has one writer. They live on in running clusters, so a
field may be added, with a default, but never renamed or given another meaning.
"""

from collections.abc import Collection
from typing import Annotated, Any, Literal, TypeVar, cast

import msgspec

from gpuslice import errors

VERSION = 1
MAX_CARDS = 64
MAX_MIB = 2**30
_SHARED, _INSTANCE = "pods of another tool use it", "it is a MIG instance, which this release cannot place"

Arrangement = Literal["any", "together", "apart"]
Strategy = Literal["least-waste", "binpack", "spread"]
Replicas = Literal["any", "prefer-apart", "apart"]  # the strictest last
Level = Literal["watched", "mps", "preload", "driver", "hard"]
WATCHED, MPS, PRELOAD, DRIVER = "watched", "mps", "preload", "driver"
HARD, HARD_LEVELS = "hard", (DRIVER, PRELOAD)  # a policy may require any of these, and no card has the first
MIG = "MIG"  # a word of the model of every MIG instance, before its profile
MIG_SLICES = 7  # of a card whose driver cannot be asked
CDI, OPERATOR, GKE, ENVVAR = HANDOVERS = ("cdi", "operator", "gke", "envvar")
Mib = Annotated[int, msgspec.Meta(ge=0, le=MAX_MIB)]
Percent = Annotated[int, msgspec.Meta(ge=0, le=100)]


def has_level(levels: Collection[str], wanted: str) -> bool:
    return not wanted or any(level in levels for level in (HARD_LEVELS if wanted == HARD else (wanted,)))


class RecordError(errors.UserError, ValueError):
    """An annotation does not hold a record that this release can read."""


class Value(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """Immutable, with camelCase keys and without the fields that are at their default."""


class Selector(Value, frozen=True):
    """Which cards are acceptable. An empty list sets no condition."""

    models: tuple[str, ...] = ()
    exclude_models: tuple[str, ...] = ()
    uuids: tuple[str, ...] = ()
    exclude_uuids: tuple[str, ...] = ()
    min_memory_mib: Mib = msgspec.field(default=0, name="minMemoryMiB")
    max_memory_mib: Mib = msgspec.field(default=0, name="maxMemoryMiB")
    level: str = ""
    by_variable: bool = False


class Ask(Value, frozen=True):
    """What a container wants of one card, with memory in MiB or as a percent of that card."""

    memory_mib: Mib = msgspec.field(default=0, name="memoryMiB")
    memory_percent: Percent = 0
    core: Percent = 0
    select: Selector = Selector()
    exclusive: bool = False  # no other container may use the card, even if memory is left

    def __post_init__(self) -> None:
        if bool(self.memory_mib) == bool(self.memory_percent):
            raise ValueError("a share needs exactly one of memoryMiB and memoryPercent")


class Variable(Value, frozen=True):
    """A variable that another tool would have set: a fact about the container's card, if any, then `text`.

    The facts are `memory`, `core`, `portion`, `cardMemory` and `cardIndex`. An unknown one is skipped.
    """

    name: str
    fact: str = ""
    text: str = ""
    unit_mib: Annotated[int, msgspec.Meta(ge=1)] = msgspec.field(default=1, name="unitMiB")
    each_card: bool = False  # one for each card, with _0, _1, ... after the name


class Attachment(Value, frozen=True):
    """The container that gets an attach pod's share. Both pods are in the same namespace."""

    pod: str
    uid: str
    container: str
    labels: dict[str, str] = {}  # the target pod's labels when the share was attached
    own: tuple["Share", ...] = ()  # what the container was started with


class User(Value, frozen=True):
    """A process that has a card open."""

    pid: int  # as its container numbers it
    name: str


class Attached(Value, frozen=True):
    """What the agent has done for an attach pod."""

    state: str = ""  # `attached`, `failed`, or `revoked` while the card is still open
    devices: tuple[str, ...] = ()
    container_id: str = ""
    problem: str = ""
    answers: str = ""  # the last request to detach that it has refused
    users: tuple[User, ...] = ()


class Intent(Value, frozen=True):
    """What a pod wants. Each request of one container goes to a different card."""

    containers: dict[str, Annotated[tuple[Ask, ...], msgspec.Meta(min_length=1, max_length=MAX_CARDS)]]
    select: Selector = Selector()
    arrangement: Arrangement | None = None
    strategy: Strategy | None = None
    variables: dict[str, tuple[Variable, ...]] = {}
    frameworks: tuple[str, ...] | None = None  # whose variables the agent sets; None is the usual ones
    attach: Attachment | None = None
    linked: bool = False  # the cards of each container must be joined by NVLink
    replicas: Replicas = "any"  # whether it shares cards with the other pods of its workload


class Share(Value, frozen=True, omit_defaults=False):
    """What a container is granted of one card."""

    uuid: str
    memory_mib: Mib = msgspec.field(name="memoryMiB")
    core: Percent = 0


class Limit(Value, frozen=True, omit_defaults=False):
    """All that may be granted of a card that a policy overcommits."""

    memory_mib: int = msgspec.field(name="memoryMiB")
    core: int


class Placement(Value, frozen=True):
    """What a pod is granted. A container's shares are in the order of its requests."""

    containers: dict[str, tuple[Share, ...]]
    policy: str = ""
    overcommit: dict[str, Limit] = {}  # by UUID, so that the agent checks by the rule that the extender used
    level: str = ""  # that the policy requires of the cards
    exclusive: tuple[str, ...] = ()  # the UUIDs of the cards that it keeps to itself
    bound_at: int = 0  # seconds since 1970; given only where there are queues, for their minRuntime
    # The UID of a gang's member that was bound together with this one. While that has no node, the gang is
    # bound only in part. A member that was bound alone names itself.
    next_member: str = ""
    lent: bool = False  # its cards were kept for a waiting pod or gang, which may evict it
    parts: dict[str, float] = {}  # by the UUID of a MIG instance, its part of its card
    resized: bool = False  # its memory is no longer what its containers were started with
    by_kueue: bool = False  # Kueue admitted it; the label that says so can be removed


class Resize(Value, frozen=True):
    """A request for another amount of memory. Anyone who may edit the pod can write one."""

    id: Annotated[str, msgspec.Meta(max_length=64)]
    container: Annotated[str, msgspec.Meta(max_length=63)]
    memory_mib: Annotated[int, msgspec.Meta(ge=1, le=MAX_MIB)] = msgspec.field(name="memoryMiB")

    def applied_to(self, shares: tuple[Share, ...]) -> tuple[Share, ...]:
        """Split evenly over the container's cards, as a request is."""
        each = -(-self.memory_mib // max(len(shares), 1))
        return tuple(Share(share.uuid, each, share.core) for share in shares)


class Resized(Value, frozen=True):
    answers: str  # the request's ID
    problem: str = ""  # why it was refused


class Nomination(Value, frozen=True):
    """The share reserved for a pod while the pods that it preempted end."""

    node: str
    placement: Placement
    expires: float  # seconds since 1970


class OtherShare(Value, frozen=True):
    """What a container has of a card from another tool."""

    pod: str  # namespace/name
    container: str
    memory_mib: Mib = msgspec.field(name="memoryMiB")
    core: Percent = 0


class Mig(Value, frozen=True):
    """What makes a card a MIG instance."""

    parent: str  # the UUID of the card that it is a part of
    slices: Annotated[int, msgspec.Meta(ge=1)]  # of compute
    parent_slices: Annotated[int, msgspec.Meta(ge=1)] = MIG_SLICES
    caps: tuple[int, ...] | None = ()  # the N of each of its /dev/nvidia-caps/nvidia-capN; None if unknown


class Card(Value, frozen=True):
    uuid: str
    model: str
    memory_mib: Mib = msgspec.field(name="memoryMiB")
    healthy: bool
    nvlink: int | None = None  # cards with the same number are joined by NVLink
    numa: int | None = None
    problem: str = ""  # why it is unhealthy
    level: str = ""  # the strongest way in which shares are enforced on it; empty if there is none
    also: tuple[str, ...] = ()  # the other ways that are in force on it
    minor: int | None = None  # the N of its /dev/nvidiaN, which is not its index
    by_variable: bool = False  # NVIDIA_VISIBLE_DEVICES alone gives a container all that the agent would
    others: tuple[OtherShare, ...] = ()
    mig: Mig | None = None

    @property
    def uuids(self) -> tuple[str, ...]:
        """Those that name it: a card's UUID names all of its MIG instances."""
        return (self.uuid, self.mig.parent) if self.mig else (self.uuid,)

    @property
    def part(self) -> float:
        """Of a physical card."""
        return self.mig.slices / self.mig.parent_slices if self.mig else 1

    @property
    def levels(self) -> tuple[str, ...]:
        return (self.level, *self.also) if self.level else ()


class LeftOut(Value, frozen=True):
    """A card that is on the node and is not offered. The reason includes the fix."""

    uuid: str
    model: str
    reason: str


class Inventory(Value, frozen=True):
    cards: Annotated[tuple[Card, ...], msgspec.Meta(max_length=MAX_CARDS)]
    draining: bool = False  # the agent is ending or not yet serving, so a pod bound now would fail
    left_out: tuple[LeftOut, ...] = ()
    attaches: bool = False  # the agent serves attach pods
    handover: str = ""  # how containers get their cards, one of HANDOVERS; empty from an older agent
    detected_handover: str = ""  # what the agent would have chosen, if it was told to use another mode

    def __post_init__(self) -> None:
        if len({card.uuid for card in self.cards}) < len(self.cards):
            raise ValueError("two cards have the same UUID")

    @property
    def uuids(self) -> list[str]:
        """Also of the cards that are left out, and of those that have MIG instances."""
        return [uuid for card in self.cards for uuid in card.uuids] + [card.uuid for card in self.left_out]


class _Versioned(msgspec.Struct):
    v: int


Record = TypeVar("Record", Intent, Placement, Inventory, Nomination, Attached, Resize, Resized)


def encode(record: Intent | Placement | Inventory | Nomination | Attached | Resize | Resized) -> str:
    if isinstance(record, Inventory):
        record = _with_guarded_cards(record, hide=True)
    elif isinstance(record, Intent):
        record = _with_guard(record, MAX_MIB)
    return msgspec.json.encode({"v": VERSION, **msgspec.to_builtins(record)}).decode()


def decode(kind: type[Record], text: str) -> Record:
    name = kind.__name__.lower()
    try:
        version = msgspec.json.decode(text, type=_Versioned).v
        if version == VERSION:
            record: Any = msgspec.json.decode(text, type=kind)
            if kind is Inventory:
                record = _with_guarded_cards(record, hide=False)
            return cast(Record, _with_guard(record, 0) if kind is Intent else record)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise RecordError(f"the {name} record is unreadable: {error}") from error
    raise RecordError(f"the {name} record has version {version}, and this release reads only {VERSION}")


def _with_guard(intent: Intent, least_mib: int) -> Intent:
    """The first release skips these conditions and would grant any cards, so it sees a size that none has."""
    if not (intent.linked or intent.replicas == "apart"):
        return intent
    select = msgspec.structs.replace(intent.select, min_memory_mib=least_mib)
    return msgspec.structs.replace(intent, select=select)


def _with_guarded_cards(inventory: Inventory, *, hide: bool) -> Inventory:
    """The first release skips `others` and `mig`, and would misplace pods, so it sees an unhealthy card."""

    def changed(card: Card) -> Card:
        guard = _SHARED if card.others else _INSTANCE if card.mig else ""
        was, problem = ("", guard) if hide else (guard, "")
        matches = guard and (card.healthy, card.problem) == (not was, was)
        return msgspec.structs.replace(card, healthy=not problem, problem=problem) if matches else card

    if not any(card.others or card.mig for card in inventory.cards):
        return inventory
    return msgspec.structs.replace(inventory, cards=tuple(map(changed, inventory.cards)))
