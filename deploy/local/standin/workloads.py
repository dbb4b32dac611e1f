"""What a pod would do if it ran: its containers' environment, its end, and the status that says so."""

import datetime
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from gpuslice.api import objects

ENVIRONMENT = "standin.gpuslice.io/env"


class Variable(objects.Fields):
    name: str
    value: str = ""
    value_from: dict[str, dict[str, Any]] = {}  # noqa: RUF012


class Container(objects.Container):
    image: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()


class Spec(objects.PodSpec):
    containers: list[Container] = msgspec.field(default_factory=list)  # type: ignore[assignment]
    init_containers: list[Container] = msgspec.field(default_factory=list)  # type: ignore[assignment]
    restart_policy: str = "Always"


class Pod(objects.Pod):
    spec: Spec = msgspec.field(default_factory=Spec)


def now() -> str:
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def environment(pod: Pod, container: Container, from_plugins: Mapping[str, str]) -> dict[str, str]:
    """The spec wins over the plugins. Variables from ConfigMaps, Secrets and resources are left out."""
    variables = dict(from_plugins)
    for variable in container.env:
        if not variable.value_from:
            variables[variable.name] = variable.value
        elif "fieldRef" in variable.value_from:
            variables[variable.name] = _field(pod, variable.value_from["fieldRef"]["fieldPath"])
    return variables


def _field(pod: Pod, path: str) -> str:
    metadata = pod.metadata
    if match := re.fullmatch(r"metadata\.(annotations|labels)\['(.*)'\]", path):
        return (metadata.labels if match[1] == "labels" else metadata.annotations).get(match[2], "")
    return {
        "metadata.name": metadata.name,
        "metadata.namespace": metadata.namespace,
        "metadata.uid": metadata.uid,
        "spec.nodeName": pod.spec.node_name,
    }.get(path, "")


def exit_code(container: Container) -> int | None:
    """For a command that is `true` or `false` or ends in `exit N`. Any other runs on."""
    line = " ".join((*container.command, *container.args)).strip()
    if match := re.fullmatch(r"(?:\S*sh -c )?(?:\S*/)?(true|false)", line):
        return int(match[1] == "false")
    match = re.search(r"\bexit (\d{1,9});?$", line)
    return int(match[1]) % 256 if match else None


def phase(pod: Pod) -> str:
    """Where the pod comes to rest. A container that would be restarted counts as running."""
    policy = pod.spec.restart_policy
    if any(exit_code(init) for init in pod.spec.init_containers if init.restart_policy != "Always"):
        return "Failed" if policy == "Never" else "Pending"
    codes = [exit_code(container) for container in pod.spec.containers]
    if policy == "Always" or None in codes or (policy == "OnFailure" and any(codes)):
        return "Running"
    return "Failed" if any(codes) else "Succeeded"


def status(pod: Pod) -> dict[str, Any]:
    moment, reached = now(), phase(pod)

    def of(container: Container, code: int | None) -> dict[str, Any]:
        ended = {"exitCode": code, "reason": "Error" if code else "Completed", "finishedAt": moment}
        state = {"running": {"startedAt": moment}} if code is None else {"terminated": ended}
        fixed = {"name": container.name, "image": container.image, "imageID": "", "restartCount": 0}
        return fixed | {"state": state, "ready": code is None, "started": code is None}

    def code(container: Container, *, plain_init: bool) -> int | None:
        return exit_code(container) or 0 if plain_init or reached != "Running" else None

    truth = {"PodScheduled": True, "Initialized": reached != "Pending"}
    truth |= dict.fromkeys(("ContainersReady", "Ready"), reached == "Running")
    return {
        "phase": reached,
        "message": None,
        "startTime": moment,
        "conditions": [
            {"type": kind, "status": str(holds), "lastTransitionTime": moment}
            for kind, holds in truth.items()
        ],
        "initContainerStatuses": [
            of(init, code(init, plain_init=init.restart_policy != "Always"))
            for init in pod.spec.init_containers
        ],
        "containerStatuses": [
            of(app, code(app, plain_init=False)) for app in pod.spec.containers if reached != "Pending"
        ],
    }
