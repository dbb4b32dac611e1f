"""The tables of `top`: use against grant, the heaviest first."""

import time

from cli.cluster import model
from cli.printers import cells, table

_AMOUNTS = ("USED", "GRANTED", "OF-GRANT", "COMPUTE-USED", "COMPUTE-GRANTED")


def heaviest_first(tenants: list[model.Tenant]) -> list[model.Tenant]:
    return sorted(tenants, key=lambda tenant: _weight(tenant.used_mib, tenant.granted_mib))


def heaviest_nodes_first(nodes: list[model.Node]) -> list[model.Node]:
    return sorted(nodes, key=lambda node: _weight(cells.total(card.used_mib for card in node.cards), 0))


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
    for tenant in tenants:
        stray = not tenant.granted_mib
        note = "STRAY" if stray else "OVER" if tenant.over else ""
        row = (
            tenant.namespace or cells.NONE,
            tenant.pod or "<none>",
            tenant.container or cells.NONE,
            tenant.node,
            cells.UNKNOWN if tenant.index is None else str(tenant.index),
            cells.size(tenant.used_mib),
            cells.size(tenant.granted_mib),
            cells.NONE if stray else _of_grant(tenant.used_mib, tenant.granted_mib, look),
            cells.percent(tenant.used_core),
            cells.percent(tenant.granted_core) if tenant.granted_core else cells.NONE,
            *(tenant.model or cells.UNKNOWN, tenant.uuid) * look.wide,
            ", ".join(filter(None, (note, tenant.attachment))) or cells.NONE,
        )
        key = (tenant.namespace, tenant.pod, tenant.container, tenant.uuid)
        rows.append(table.Row(key, row[first:], "red" if stray or tenant.over else ""))
    return table.Table(header[first:], rows)


def of_idle(tenants: list[model.Tenant], unmeasured: int, look: cells.Look) -> table.Table:
    usual, now = of_tenants(tenants, look), time.time()
    rows = [
        row._replace(cells=[*row.cells[:-1], cells.duration(now - (tenant.idle_since or now)), row.cells[-1]])
        for row, tenant in zip(usual.rows, tenants, strict=True)
    ]
    granted = cells.size(sum(tenant.granted_mib for tenant in tenants))
    footer = [f"Idle: {cells.count(len(tenants), 'share')} with {granted}."]
    footer += [f"Not measured, and so never idle: {cells.count(unmeasured, 'share')}."] * bool(unmeasured)
    return table.Table((*usual.header[:-1], "IDLE", usual.header[-1]), rows, footer)


def of_nodes(nodes: list[model.Node], look: cells.Look) -> table.Table:
    header = ("NODE", "CARDS", "MEMORY", *_AMOUNTS, *("ADDRESS",) * look.wide, "NOTE")
    return table.Table(header, [_node(node, look) for node in nodes])


def _node(node: model.Node, look: cells.Look) -> table.Row:
    cards = node.cards
    known = bool(cards) and cards[0].granted_known
    used = cells.total(card.used_mib for card in cards) if cards else None
    granted = sum(card.granted_mib for card in cards)
    over = sum(tenant.over for card in cards for tenant in card.tenants)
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
