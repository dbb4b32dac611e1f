"""What is known about an install, and what a check makes of it."""

import dataclasses
import datetime
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

Object = Mapping[str, Any]
Level = Literal["ok", "warning", "unknown", "FAULT"]

PROBE_NAMESPACE = "default"


class Failed(NamedTuple):
    """The API server's refusal. The status is 0 when no answer came."""

    status: int
    message: str


class Unread(Exception):
    """A check needs a fact that the API server did not give."""

    def __init__(self, failed: Failed) -> None:
        super().__init__(failed.message)
        self.status = failed.status


class Finding(NamedTuple):
    level: Level
    text: str
    fix: str = ""


@dataclasses.dataclass(frozen=True)
class Facts:
    """`answers` are the API's own objects, by the names that `gathering` gives them."""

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
        raise Unread(answer)

    def all(self, name: str) -> list[Object]:
        return list(self.one(name).get("items") or ())

    def pods(self, component: str) -> list[Object]:
        return [
            each
            for each in self.all("pods")
            if each["metadata"].get("labels", {}).get("app.kubernetes.io/component") == component
            and "deletionTimestamp" not in each["metadata"]
        ]

    def clients(self) -> list[Object]:
        """How the API server calls each of the webhook's rules."""
        configurations = (self.one("mutating"), self.one("validating"))
        return [rule["clientConfig"] for each in configurations for rule in each.get("webhooks", ())]

    def runs_outside(self) -> bool:
        """Whether the parts are plain processes, which the API cannot show."""
        clients = self.clients()
        return bool(clients) and all("url" in each for each in clients)

    def kubectl(self, arguments: str) -> str:
        return f"`kubectl -n {self.namespace} {arguments}`"

    @property
    def reinstall(self) -> str:
        return (
            f"run `helm upgrade --install gpuslice deploy/chart -n {self.namespace}` with your values; "
            "if gpuslice is in another namespace, pass --namespace"
        )
