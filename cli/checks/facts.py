"""The objects that `doctor` has read from the cluster, and the findings that its checks report."""

import dataclasses
import datetime
import functools
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

Object = Mapping[str, Any]
Level = Literal["ok", "warning", "unknown", "FAULT"]

PROBE_NAMESPACE = "default"
FIX_AGENTS = "Fix the faults of the check `agents` first."
FIX_VERSION = "Use the same release of gpuslice for this command and for the agent."
RETRY = "Run this command again."


class Failed(NamedTuple):
    """A request that the API server refused. The status is 0 when no answer came."""

    status: int
    message: str


class ReadError(Exception):
    """A check needs an object that could not be read."""

    def __init__(self, failed: Failed) -> None:
        super().__init__(failed.message)
        self.status = failed.status


class Finding(NamedTuple):
    level: Level
    text: str
    fix: str = ""


ok = functools.partial(Finding, "ok")
warning = functools.partial(Finding, "warning")
unknown = functools.partial(Finding, "unknown")
fault = functools.partial(Finding, "FAULT")


@dataclasses.dataclass(frozen=True)
class Facts:
    """`answers` are the API's own objects, under the names that `collect` gives them."""

    namespace: str
    now: datetime.datetime
    answers: Mapping[str, Object | Failed]
    probe_namespace: str = PROBE_NAMESPACE

    def one(self, name: str) -> Object:
        """The object, which is empty if it does not exist."""
        answer = self.answers.get(name, {})
        if not isinstance(answer, Failed):
            return answer
        if answer.status == 404:
            return {}
        raise ReadError(answer)

    def all(self, name: str) -> list[Object]:
        return list(self.one(name).get("items") or ())

    def pods(self, component: str) -> list[Object]:
        return [
            pod
            for pod in self.all("pods")
            if pod["metadata"].get("labels", {}).get("app.kubernetes.io/component") == component
            and "deletionTimestamp" not in pod["metadata"]
        ]

    def clients(self) -> list[Object]:
        """The clientConfig of each of the webhook's rules."""
        configurations = (self.one("mutating"), self.one("validating"))
        return [rule["clientConfig"] for config in configurations for rule in config.get("webhooks", ())]

    def runs_outside(self) -> bool:
        """Whether the components run as plain processes, which the API cannot show."""
        clients = self.clients()
        return bool(clients) and all("url" in client for client in clients)

    def containers(self, workload: str) -> list[Object]:
        spec = self.one(workload).get("spec", {}).get("template", {}).get("spec", {})
        return [*spec.get("initContainers", ()), *spec.get("containers", ())]

    def flag(self, workload: str, name: str) -> str:
        """Its value, or an empty string."""
        arguments = (word for container in self.containers(workload) for word in container.get("args", ()))
        return next((word.partition("=")[2] for word in arguments if word.startswith(f"{name}=")), "")

    def kubectl(self, arguments: str) -> str:
        return f"`kubectl -n {self.namespace} {arguments}`"

    @property
    def reinstall(self) -> str:
        return (
            f"Run `helm upgrade --install gpuslice deploy/chart -n {self.namespace}` with your values. "
            "If gpuslice is installed in another namespace, name it with --namespace."
        )
