"""Prints the plan of a move."""

from collections.abc import Iterator, Sequence
from typing import Any

from cli.migration import plan
from cli.printers import cells, text
from gpuslice.text import spelling, units

_MOST_NODES = 10


def as_json(found: plan.Plan) -> dict[str, Any]:
    listed = ("workloads", "quotas", "steps", "back")
    tools = [{"name": name, "nodes": nodes} for name, nodes in found.tools.items()]
    return {"tools": tools, **{key: list(map(_fields, getattr(found, key))) for key in listed}}


def _fields(item: Any) -> dict[str, Any]:
    return {"cardMiB" if name == "card_mib" else name: value for name, value in item._asdict().items()}


def lines(found: plan.Plan) -> Iterator[str]:
    return map(text.plain, _lines(found))


def _lines(found: plan.Plan) -> Iterator[str]:
    if not (found.tools or found.workloads or found.quotas):
        yield "There is nothing to move: no other GPU tool serves a node, and no workload is written for one."
        return
    yield "Tools"
    for tool, nodes in found.tools.items():
        yield f"  {tool} serves {spelling.listing(nodes, _MOST_NODES)}."
    yield from ["  No other tool serves a node."] * (not found.tools)
    yield from ("", "Workloads")
    changed = [workload for workload in found.workloads if workload.refused or workload.differences]
    for workload in changed:
        about = f"{workload.kind} {workload.namespace}/{workload.name}"
        yield (
            f"  {about} would be refused: {workload.refused}"
            if workload.refused
            else f"  {about} would differ:"
        )
        yield from (f"    {difference}" for difference in workload.differences)
    yield f"  {cells.count(len(found.workloads) - len(changed), 'workload')} would be read as before."
    yield from ("", "Quotas") * bool(found.quotas)
    for gap in found.quotas:
        quota = ", ".join(f"{field}: {amount}" for field, amount in gap.policy["quota"].items())
        yield f"  Namespace {gap.namespace} has {gap.limits}."
        yield f"    With cards of {units.format_mib(gap.card_mib)}, its policy needs the quota {quota}."
    yield from _steps("Steps", found.steps)
    yield from _steps("The way back", found.back)


def _steps(title: str, steps: Sequence[plan.Step]) -> Iterator[str]:
    yield from ("", title)
    for number, step in enumerate(steps, 1):
        yield f"  {number}. {step.text}"
        yield from (f"       {command}" for command in step.commands)
