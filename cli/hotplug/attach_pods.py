"""Writes the manifest of an attach pod, which reserves the share that `attach` gives to a running pod."""

from collections.abc import Mapping
from typing import Any

from cli.cluster import own_pods
from gpuslice.api import names

Manifest = dict[str, Any]

_LONGEST_PREFIX = 53  # the API server adds five characters to at most 58
# Stated, since a ResourceQuota may require them and a LimitRange would give far more.
_RESOURCES = {"requests": {"cpu": "1m", "memory": "16Mi"}, "limits": {"cpu": "100m", "memory": "64Mi"}}
_FROM_TARGET = ("priorityClassName", "imagePullSecrets")


def manifest(target: Manifest, annotations: Mapping[str, str], seconds: int | None) -> Manifest:
    """The webhook adds the image, the owner reference and the affinity to the target's node."""
    name = target["metadata"]["name"]
    spec = own_pods.restricted_spec({"name": "holder", "resources": _RESOURCES}, runAsUser=65532)
    spec |= {key: target["spec"][key] for key in _FROM_TARGET if key in target["spec"]}
    if seconds:
        spec["activeDeadlineSeconds"] = seconds
    metadata = {
        "generateName": f"{name[:_LONGEST_PREFIX].rstrip('.')}-gpu-",
        "annotations": {names.ATTACH_TO: name, **annotations},
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
