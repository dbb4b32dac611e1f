"""Keeps the slot off plain init containers, where they can get their cards without it.

A restarted kubelet admits its pods again, and needs the device plugin for each container that has ended.
If the agent has not registered by then, it kills the pod, even though the init container has long finished.
"""

from collections.abc import Iterator

import msgspec

from gpuslice.api import frameworks, names, records
from webhook.model import patches
from webhook.parse import pod_request

_FROM_BINDING = {
    names.CARDS_VARIABLE: names.DEVICES_PREFIX,
    names.MEMORY_VARIABLE: names.MEMORY_PREFIX,
    names.CORE_VARIABLE: names.CORE_PREFIX,
}
_FRACTIONS = (names.FRACTION_VARIABLE, names.FREE_FRACTION_VARIABLE)


def asking(request: pod_request.Request) -> list[pod_request.ContainerRequest]:
    return [demand for demand in request.demands if demand.asks and demand.member.role == "init container"]


def without_slot(request: pod_request.Request) -> tuple[pod_request.Request, set[str]]:
    """The request for cards that the variable gives, and the init containers that then need no slot.

    Another tool's variables and the fractions depend on the card, so only the agent can set those.
    """
    intent = request.intent
    if not intent or frameworks.PYTORCH in (intent.frameworks or ()):
        return request, set()
    chosen = {
        demand.member.container.name
        for demand in asking(request)
        if not any(name in word for word in demand.member.container.command_line for name in _FRACTIONS)
    } - intent.variables.keys()
    replace = msgspec.structs.replace
    narrowed = {
        name: tuple(
            replace(ask, select=replace(ask.select, by_variable=True)) for ask in intent.containers[name]
        )
        for name in chosen
    }
    return request._replace(intent=replace(intent, containers=intent.containers | narrowed)), chosen


def variables(demand: pod_request.ContainerRequest, intent: records.Intent) -> Iterator[patches.Operation]:
    """In place of the agent's. They follow the patch that gives the container NVIDIA_VISIBLE_DEVICES."""
    container, wanted = (
        demand.member.container,
        frameworks.USUAL if intent.frameworks is None else intent.frameworks,
    )
    entries = [
        patches.from_annotation(name, prefix + container.name) for name, prefix in _FROM_BINDING.items()
    ]
    for framework, (name, value) in frameworks.GROW_AS_NEEDED.items():
        if framework in wanted and not container.variables(name):
            entries.append({"name": name, "value": value})
    with_env = demand.member._replace(container=msgspec.structs.replace(container, env=container.env or []))
    for entry in entries:
        yield from patches.variable(with_env, entry)
