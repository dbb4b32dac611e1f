"""The table of `nodes`: a row for each card."""

import collections
from collections.abc import Iterable, Iterator, Sequence

from cli.cluster import model
from cli.printers import cells, table

_HEADER = ("NODE", "CARD", "MODEL", "GRANTED", "USED", "COMPUTE", "STATUS", "HOLDERS")
_WIDE = ("ADDRESS", "UUID", "FREE", "COMPUTE-USED", "HANDOVER")


def make(overview: model.Overview, look: cells.Look) -> table.Table:
    if not overview.nodes_known:
        return table.Table(_arrange(look, _HEADER, _WIDE), list(_rows_from_pods(overview.pods, look)))
    rows = [row for node in overview.nodes for row in _rows(node, look)]
    return table.Table(_arrange(look, _HEADER, _WIDE), rows, list(_totals(overview)))


def _arrange(look: cells.Look, usual: Sequence[str], wide: Sequence[str]) -> Sequence[str]:
    return (*usual[:-1], *wide, usual[-1]) if look.wide else usual


def _rows(node: model.Node, look: cells.Look) -> Iterator[table.Row]:
    address, mode, none = node.address or cells.NONE, node.handover or cells.NONE, cells.NONE
    for card in node.cards:
        status, colour = _status(node, card)
        notes = [_holders(card.tenants, card.strays, card.granted_known), node.fault, card.problem]
        usual = (node.name, str(card.index), card.model, *_amounts([card], look), status, _join(notes))
        wide = (address, card.uuid, _free([card]), cells.percent(card.used_core), mode) if look.wide else ()
        yield table.Row((node.name, card.uuid), _arrange(look, usual, wide), colour)
    for out in node.left_out:
        usual = (node.name, none, out.model, none, none, none, "LeftOut", out.reason)
        yield table.Row(
            (node.name, out.uuid or out.reason), _arrange(look, usual, (address, out.uuid, none, none, mode))
        )
    if not (node.cards or node.left_out):
        usual = (node.name, none, none, none, none, none, "Unavailable", node.fault or "it has no cards")
        yield table.Row((node.name,), _arrange(look, usual, (address, none, none, none, mode)), "red")
    if len(node.cards) > 1 and look.totals:
        usual = (node.name, "all", none, *_amounts(node.cards, look), none, none)
        yield table.Row(
            (node.name, "all"), _arrange(look, usual, (address, none, _free(node.cards), none, mode)), "cyan"
        )


def _join(notes: Iterable[str]) -> str:
    return "; ".join(filter(None, notes)) or cells.NONE


def _amounts(cards: Sequence[model.Card], look: cells.Look) -> tuple[str, str, str]:
    granted = limit = memory = core = limit_core = 0
    for card in cards:
        granted, limit, memory = granted + card.granted_mib, limit + card.limit_mib, memory + card.memory_mib
        core, limit_core = core + card.granted_core, limit_core + card.limit_core
    used, known = cells.total(card.used_mib for card in cards), cards[0].granted_known
    amount = cells.at_least(cells.size(granted), known)
    return (
        f"{look.bar(granted, limit, complete=known)} {amount}/{cells.size(limit)}",
        f"{look.bar(used, memory)} {cells.size(used)}",
        f"{cells.at_least(str(core), known)}/{limit_core}%",
    )


def _free(cards: Sequence[model.Card]) -> str:
    return cells.size(cells.total(card.free_mib for card in cards))


def _status(node: model.Node, card: model.Card) -> tuple[str, str]:
    if not card.healthy:
        word, colour = "Unhealthy", "red"
    elif node.fault:
        word, colour = "Unavailable", "red"
    elif card.withdrawn:
        word, colour = "Cordoned" if card.cordoned else "Withdrawn", "yellow"
    else:
        word, colour = "Ready", "yellow" if card.strays or any(tenant.over for tenant in card.tenants) else ""
    return f"{word},{card.level}" if card.level else word, colour


def _holders(tenants: Sequence[model.Tenant], strays: Sequence[model.Tenant], complete: bool) -> str:
    pods = collections.defaultdict[str, list[model.Tenant]](list)
    for tenant in tenants:
        pods[f"{tenant.namespace}/{tenant.pod}"].append(tenant)
    words = [f"{name} ({cells.size(_held(shares))}{_marks(shares)})" for name, shares in pods.items()]
    words += [f"{f'{stray.namespace}/{stray.pod}' if stray.pod else 'no pod'} (stray)" for stray in strays]
    return ", ".join(words if complete else [*words, cells.UNKNOWN])


def _marks(shares: Sequence[model.Tenant]) -> str:
    marks = ", from another tool" * any(share.other_tool for share in shares)
    for share in shares:
        if share.attachment:
            marks += (
                f", {share.container}: {share.attachment}" if len(shares) > 1 else f", {share.attachment}"
            )
    return marks + (", over" if any(share.over for share in shares) else "")


def _held(shares: Sequence[model.Tenant]) -> int:
    """The shares are one pod's, in the order of starting. An init container runs beside those before it."""
    running = peak = 0
    for share in shares:
        peak = max(peak, running + share.granted_mib)
        running += 0 if share.init else share.granted_mib
    return peak


def _rows_from_pods(pods: Sequence[model.Pod], look: cells.Look) -> Iterator[table.Row]:
    """Without the right to read nodes, the user's own pods still say which cards they hold."""
    cards = collections.defaultdict[tuple[str, str], list[model.Tenant]](list)
    for share in (share for pod in pods for share in pod.shares):
        cards[share.node, share.uuid].append(share)
    unknown = cells.UNKNOWN
    for (node, uuid), shares in sorted(cards.items()):
        usual = (node, uuid, *[unknown] * 5, _holders(shares, (), complete=False))
        yield table.Row((node, uuid), _arrange(look, usual, (unknown, uuid, *[unknown] * 3)))


def _totals(overview: model.Overview) -> Iterator[str]:
    cards = [card for node in overview.nodes for card in node.cards]
    if not cards:
        return
    known = all(card.granted_known for card in cards)
    granted, limit = sum(card.granted_mib for card in cards), sum(card.limit_mib for card in cards)
    core, limit_core = sum(card.granted_core for card in cards), sum(card.limit_core for card in cards)
    used = [card.used_mib for card in cards if card.used_mib is not None]
    in_use = cells.size(sum(used) if used else None)
    if 0 < len(used) < len(cards):
        in_use += f" on the {cells.count(len(used), 'card')} measured"
    yield (
        f"{cells.count(len(overview.nodes), 'node')}, {cells.count(len(cards), 'card')}. "
        f"Memory granted: {cells.at_least(cells.size(granted), known)} of {cells.size(limit)} "
        f"({cells.at_least(cells.portion(granted, limit), known)}), used: {in_use}. "
        f"Compute granted: {cells.at_least(cells.portion(core, limit_core), known)}."
    )
    closed = [
        card
        for node in overview.nodes
        for card in node.cards
        if node.fault or card.withdrawn or not card.healthy
    ]
    if closed:
        memory = cells.size(sum(card.limit_mib for card in closed))
        yield f"Taking no new pods: {cells.count(len(closed), 'card')} with {memory}."
    if waiting := sum(pod.phase == "Waiting" for pod in overview.pods):
        yield f"Waiting: {cells.count(waiting, 'pod')}; `gpuslice pods -A` says why."
