"""A holder pod, as `attach` writes it and as both commands read it."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from gpuslice.api import names, objects

Manifest = dict[str, Any]

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.03, 0.25
_LONGEST_PREFIX = 53  # the API server adds five characters to at most 58


class Status(objects.PodStatus):
    message: str = ""
    conditions: tuple[objects.Condition, ...] = ()


class Holder(objects.Pod):
    status: Status = msgspec.field(default_factory=Status)


def manifest(target: Manifest, annotations: Mapping[str, str], seconds: int | None) -> Manifest:
    """The webhook adds the image, the owner and the pin. It passes the strictest Pod Security level."""
    name = target["metadata"]["name"]
    container = {
        "name": "holder",
        # Stated, since a ResourceQuota may insist and a LimitRange would give far more.
        "resources": {
            "requests": {"cpu": "1m", "memory": "16Mi"},
            "limits": {"cpu": "100m", "memory": "64Mi"},
        },
        "imagePullPolicy": "IfNotPresent",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    spec = {
        "containers": [container],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 1,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 65532,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        **{
            key: target["spec"][key]
            for key in ("priorityClassName", "imagePullSecrets")
            if key in target["spec"]
        },
        **({"activeDeadlineSeconds": seconds} if seconds else {}),
    }
    metadata = {
        "generateName": f"{name[:_LONGEST_PREFIX].rstrip('.')}-gpu-",
        "annotations": {names.ATTACH_TO: name, **annotations},
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def ticks(seconds: float) -> Iterator[float]:
    """The time that has passed, ever less often, until that many seconds have."""
    began, pause = time.monotonic(), _FIRST_PAUSE_SECONDS
    while (passed := time.monotonic() - began) < seconds:
        yield passed
        time.sleep(pause)
        pause = min(pause * 1.1, _LONGEST_PAUSE_SECONDS)
