"""The table of `pods`: a row for each share, and for each pod that has none."""

import datetime
from collections.abc import Iterator, Sequence

from cli.cluster import model
from cli.printers import cells, table

_HEADER = ("NAMESPACE", "NAME", "STATUS", "CONTAINER", "NODE", "CARD", "MEMORY", "COMPUTE", "USED", "AGE")
_WIDE = ("MODEL", "UUID", "POLICY", "ASKS")


def make(overview: model.Overview, look: cells.Look) -> table.Table:
    now = datetime.datetime.now(datetime.UTC)
    rows = [row for pod in overview.pods for row in _rows(pod, look, cells.age(pod.created, now))]
    return table.Table(_arrange(look, _HEADER, _WIDE, "REASON"), rows)


def _arrange(look: cells.Look, usual: Sequence[str], wide: Sequence[str], last: str) -> Sequence[str]:
    return (*usual[0 if look.namespaces else 1 :], *(wide if look.wide else ()), last)


def _rows(pod: model.Pod, look: cells.Look, age: str) -> Iterator[table.Row]:
    start, none = (pod.namespace, pod.name, pod.phase), cells.NONE
    for share in pod.shares:
        usual = (
            *start,
            share.container + ("(init)" if share.init else ""),
            pod.node,
            cells.UNKNOWN if share.index is None else str(share.index),
            cells.size(share.granted_mib),
            cells.percent(share.granted_core) if share.granted_core else none,
            cells.size(share.used_mib),
            age,
        )
        wide = (share.model or cells.UNKNOWN, share.uuid, pod.policy or none, pod.asks)
        notes = (share.attachment, "uses more than its share" if share.over else "")
        row = _arrange(look, usual, wide, "; ".join(filter(None, notes)) or none)
        yield table.Row((pod.uid, share.container, share.uuid), row, "red" if share.over else "")
    if not pod.shares:
        gap = cells.UNKNOWN if pod.fault else none
        usual = (*start, gap, pod.node or none, gap, gap, gap, gap, age)
        reason = pod.fault or f"asks {pod.asks}; {pod.reason}"
        whose = f"for {pod.target}: " if pod.target else ""
        row = _arrange(look, usual, (gap, gap, gap, pod.asks), whose + reason)
        yield table.Row((pod.uid,), row, "red" if pod.fault else "yellow")
