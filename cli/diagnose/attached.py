"""What `why` says of a target's attach pods."""

import datetime
from collections.abc import Iterator, Mapping

from cli.cluster import status_text
from cli.diagnose import facts, shares
from gpuslice.api import attachments, pod_allocations, records
from gpuslice.text import spelling

_NAMED = 5


def lines(known: facts.Facts) -> list[str]:
    if known.holders is None:
        return []
    holders = sorted(known.holders, key=lambda holder: holder.metadata.name)
    cards = shares.cards(known)
    found = [
        f"holder {holder.metadata.name}, for container {spelling.quote(to.container)}: "
        + "; ".join(_about(holder, cards))
        for holder in holders
        if (to := attachments.of(holder))
    ]
    if not found and status_text.attachable(known.pod):
        return [
            f"none; `gpuslice attach -n {known.pod.metadata.namespace} {known.pod.metadata.name}` adds one"
        ]
    return found


def _about(holder: facts.Holder, cards: Mapping[str, records.Card]) -> Iterator[str]:
    state = attachments.state_of(holder)
    if holder.released:
        cause = state.problem or holder.status.message
        yield f"has {'failed' if holder.status.phase == 'Failed' else 'ended'} and holds nothing" + (
            f": {cause}" if cause else ""
        )
        return
    if not holder.spec.node_name:
        yield f"waits: {status_text.reason(holder.status)}"
        yield f"see `gpuslice why -n {holder.metadata.namespace} {holder.metadata.name}`"
        return
    try:
        granted = [share for its in pod_allocations.placement_of(holder).containers.values() for share in its]
        yield ", ".join(shares.text(share, cards.get(share.uuid)) for share in granted)
    except records.RecordError as error:
        yield str(error)
    word = status_text.attachment(holder)
    yield f"{word}: {state.problem}" if state.problem else word
    if word != status_text.RELEASING:
        yield from _time_left(holder)
    elif state.users:
        users = [f"{user.name} (pid {user.pid})" for user in state.users]
        yield f"kept open by {spelling.listing(users, _NAMED)}"


def _time_left(holder: facts.Holder) -> Iterator[str]:
    seconds, start = holder.spec.active_deadline_seconds, holder.status.start_time
    if seconds is None:
        return
    if start:  # the kubelet counts from here
        seconds -= int((datetime.datetime.now(datetime.UTC) - start).total_seconds())
    minutes, rest = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    left = f"{hours}h{minutes}m" if hours else f"{minutes}m{rest}s"
    yield f"{left} left" if seconds > 0 else "its time is up"
