"""How `gpuslice defrag` asks the extender, which alone can hold room, and how it is answered.

Both go through one ConfigMap in gpuslice's namespace, so asking takes the same right as editing a policy.
"""

import msgspec

from gpuslice.api import objects, records

NAME = "gpuslice-defrag"
REQUEST, ANSWER = "request", "answer"
VALID_SECONDS = 60  # a request that was left behind must not evict pods much later


class Request(records.Value, frozen=True):
    pod: str = ""  # a UID; without it, every pod and gang that waits
    dry_run: bool = False


class Move(records.Value, frozen=True):
    pod: str  # namespace/name
    node: str
    to_node: str
    to_cards: tuple[str, ...]  # UUIDs


class Outcome(records.Value, frozen=True):
    name: str  # of the waiting pod or gang
    moves: tuple[Move, ...] = ()
    problem: str = ""


def request_in(config_map: objects.ConfigMap) -> Request | None:
    """None once it is answered, and if it is unreadable."""
    try:
        text = "" if ANSWER in config_map.data else config_map.data.get(REQUEST, "")
        return msgspec.json.decode(text, type=Request)
    except msgspec.DecodeError:
        return None


def answer_in(config_map: objects.ConfigMap) -> list[Outcome] | None:
    text = config_map.data.get(ANSWER)
    return msgspec.json.decode(text, type=list[Outcome]) if text else None
