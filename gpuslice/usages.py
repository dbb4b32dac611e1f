"""What is used of a node's cards, as its agent reports it."""

import msgspec

from gpuslice import records


class Use(records.Value, frozen=True, omit_defaults=False):
    """One container on one card. Without a `pod`, the processes there that belong to no pod."""

    uuid: str
    pod: str = ""  # namespace/name
    uid: str = ""
    container: str = ""
    granted_mib: int = msgspec.field(default=0, name="grantedMiB")  # 0 on a card that it was not given
    granted_core: int = 0
    used_mib: int = msgspec.field(default=0, name="usedMiB")
    used_core: int = 0
    pids: tuple[int, ...] = ()


class Usage(records.Value, frozen=True, omit_defaults=False):
    cards: tuple[str, ...] = ()  # those that were measured; nothing is known of the others
    containers: tuple[Use, ...] = ()
    strays: tuple[Use, ...] = ()  # on cards that they were not given
