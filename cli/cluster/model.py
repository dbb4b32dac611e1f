"""What the commands and the page show. `-o json` prints these, so a field never changes its name or meaning.

An amount in use is None where it is not known, which is not the same as 0.
"""

import msgspec

from gpuslice.api import records


class Shown(msgspec.Struct, kw_only=True, rename=lambda name: _camel(name), gc=False):
    pass


def _camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join("MiB" if word == "mib" else word.title() for word in rest)


class Tenant(Shown, kw_only=True):
    """One container's share of one card. A stray has no share, and without a `pod` it is of no pod."""

    namespace: str
    pod: str
    container: str
    node: str
    uuid: str
    model: str = ""
    init: bool = False  # a plain init container, which reuses the room of its pod's others
    granted_mib: int = 0
    granted_core: int = 0
    used_mib: int | None = None
    used_core: int | None = None
    index: int | None = None  # of the card, where its node can be read
    over: bool = False  # it uses more memory than its share and its policy's tolerance
    holders: tuple[str, ...] = ()  # the pods by which some or all of it is attached
    attachment: str = ""  # how that stands, such as `attached` or `2Gi attached, 1Gi being released`
    other_tool: bool = False  # it got the share from another tool, before its node came over
    idle_since: int | None = None  # in seconds since 1970; None while it is busy or cannot be measured


class Card(Shown, kw_only=True):
    index: int
    uuid: str
    parent: str = ""  # for a MIG instance, the UUID of its card
    model: str
    memory_mib: int
    limit_mib: int  # all that may be granted, after the policies' reserve and overcommit
    limit_core: int
    granted_mib: int  # as the extender counts it
    granted_core: int
    granted_known: bool = True  # if not, at least that much is granted, and the rest may not be free
    limit_known: bool = True  # if not, the policies could not be read, and the limits are the card's own
    free_mib: int | None = None  # all that new pods could still get; 0 if it takes none
    largest_share_mib: int | None = None  # the most of that which one container could get
    kept_for: str = ""  # the only namespace whose pods it takes for now
    used_mib: int | None = None
    used_core: int | None = None
    healthy: bool = True
    problem: str = ""
    withdrawn: bool = False
    cordoned: bool = False  # withdrawn by `gpuslice cordon`
    level: str = ""
    tenants: list[Tenant] = msgspec.field(default_factory=list)
    strays: list[Tenant] = msgspec.field(default_factory=list)


class Node(Shown, kw_only=True):
    name: str
    address: str = ""
    fault: str = ""  # why it takes no GPU pod
    cards: list[Card] = msgspec.field(default_factory=list)
    left_out: tuple[records.LeftOut, ...] = ()
    handover: str = ""  # how its containers get their cards; empty where its agent does not say


class Pod(Shown, kw_only=True):
    namespace: str
    name: str
    uid: str
    phase: str  # Waiting until it has a node, Terminating once it is deleted, and else Kubernetes' own
    created: str
    node: str = ""
    policy: str = ""
    asks: str = ""  # its request in a few words
    reason: str = ""  # why it waits
    fault: str = ""  # why its shares are unknown although it has a node
    target: str = ""  # of an attach pod, which is listed only while it has no share to show under that pod
    shares: list[Tenant] = msgspec.field(default_factory=list)


class Policy(Shown, kw_only=True):
    kind: str
    name: str
    fields: list[str]  # such as `limits.memory: 20Gi`


class Queue(Shown, kw_only=True):
    name: str
    namespaces: list[str]  # those that have a GPU pod


class Blocked(Shown, kw_only=True):
    """A workload whose pods a ResourceQuota refuses, so that they never exist."""

    namespace: str
    kind: str
    name: str
    reason: str
    refused: str  # when it last was
    lacking: int | None = None  # pods


class Overview(Shown, kw_only=True):
    nodes: list[Node] = msgspec.field(default_factory=list)
    pods: list[Pod] = msgspec.field(default_factory=list)
    policies: list[Policy] = msgspec.field(default_factory=list)
    nodes_known: bool = True  # if not, no node is listed because none may be read
    pods_known: bool = True
    only_namespace: str = ""  # the pods of the others may not be read
    stale: bool = False  # the API server is away or fails, so this is what was last seen
    queues: list[Queue] = msgspec.field(default_factory=list)  # like `blocked`, only for the page
    blocked: list[Blocked] = msgspec.field(default_factory=list)
    missing: list[str] = msgspec.field(default_factory=list)  # what could not be read, each with the fix
