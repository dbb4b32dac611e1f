"""The tables of `top`: use against grant, the heaviest first."""

from cli.cluster import model
from cli.printers import cells, table

_AMOUNTS = ("USED", "GRANTED", "OF-GRANT", "COMPUTE-USED", "COMPUTE-GRANTED")


def heaviest_first(tenants: list[model.Tenant]) -> list[model.Tenant]:
    return sorted(tenants, key=lambda each: _weight(each.used_mib, each.granted_mib))


def heaviest_nodes_first(nodes: list[model.Node]) -> list[model.Node]:
    return sorted(nodes, key=lambda each: _weight(cells.total(card.used_mib for card in each.cards), 0))


def _weight(used: int | None, granted: int) -> tuple[bool, int, int]:
    return used is None, -(used or 0), -granted


def of_tenants(tenants: list[model.Tenant], look: cells.Look) -> table.Table:
    first = 0 if look.namespaces else 1
    header = (
        "NAMESPACE",
        "POD",
        "CONTAINER",
        "NODE",
        "CARD",
        *_AMOUNTS,
        *("MODEL", "UUID") * look.wide,
        "NOTE",
    )
    rows = []
    for each in tenants:
        stray = not each.granted_mib
        note = "STRAY" if stray else "OVER" if each.over else ""
        row = (
            each.namespace or cells.NONE,
            each.pod or "<none>",
            each.container or cells.NONE,
            each.node,
            cells.UNKNOWN if each.index is None else str(each.index),
            cells.size(each.used_mib),
            cells.size(each.granted_mib),
            cells.NONE if stray else _of_grant(each.used_mib, each.granted_mib, look),
            cells.percent(each.used_core),
            cells.percent(each.granted_core) if each.granted_core else cells.NONE,
            *(each.model or cells.UNKNOWN, each.uuid) * look.wide,
            ", ".join(filter(None, (note, each.attachment))) or cells.NONE,
        )
        key = (each.namespace, each.pod, each.container, each.uuid)
        rows.append(table.Row(key, row[first:], "red" if stray or each.over else ""))
    return table.Table(header[first:], rows)


def of_nodes(nodes: list[model.Node], look: cells.Look) -> table.Table:
    header = ("NODE", "CARDS", "MEMORY", *_AMOUNTS, *("ADDRESS",) * look.wide, "NOTE")
    return table.Table(header, [_node(each, look) for each in nodes])


def _node(node: model.Node, look: cells.Look) -> table.Row:
    cards = node.cards
    known = bool(cards) and cards[0].granted_known
    used = cells.total(card.used_mib for card in cards) if cards else None
    granted = sum(card.granted_mib for card in cards)
    over = sum(each.over for card in cards for each in card.tenants)
    strays = sum(len(card.strays) for card in cards)
    notes = [f"{over} OVER" if over else "", f"{strays} STRAY" if strays else "", node.fault]
    row = (
        node.name,
        str(len(cards)) if cards or not node.fault else cells.UNKNOWN,
        cells.size(sum(card.memory_mib for card in cards) if cards else None),
        cells.size(used),
        cells.at_least(cells.size(granted), known),
        cells.NONE if known and not granted else _of_grant(used if known else None, granted, look),
        cells.portion(cells.total(card.used_core for card in cards), 100 * len(cards)),
        cells.at_least(
            cells.portion(sum(card.granted_core for card in cards), 100 * len(cards)), known or not cards
        ),
        *(node.address or cells.NONE,) * look.wide,
        ", ".join(filter(None, notes)) or cells.NONE,
    )
    return table.Row((node.name,), row, "red" if any(notes) else "")


def _of_grant(used: int | None, granted: int, look: cells.Look) -> str:
    return f"{look.bar(used, granted)} {cells.portion(used, granted)}"
