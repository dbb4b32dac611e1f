"""Where each kind of workload keeps the template of its pods."""

from collections.abc import Mapping
from typing import Any

import msgspec

_TEMPLATE = ("spec", "template")
_KINDS = ("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "ReplicationController", "Job")
PATH_TO_TEMPLATE = {**dict.fromkeys(_KINDS, _TEMPLATE), "CronJob": ("spec", "jobTemplate", *_TEMPLATE)}


def template(kind: str, workload: Mapping[str, Any]) -> dict[str, Any]:
    """Raises `msgspec.ValidationError` where the way to it is not a mapping."""
    found = dict(workload)
    for key in PATH_TO_TEMPLATE[kind]:
        found = msgspec.convert(found.get(key) or {}, dict[str, Any])
    return found
