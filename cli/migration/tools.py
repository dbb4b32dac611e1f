"""Finds the other GPU tools that serve nodes, and how to take their plugins off one."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from gpuslice.api import names, objects
from policies.api import policy_set
from webhook import public as webhook

Object = Mapping[str, Any]

NVIDIA = "NVIDIA's device plugin"
_GPU_PLUGIN = re.compile(r"nvidia|hami|vgpu|volcano|gpushare|(elastic|nano)-gpu|gpu-manager")
_SWITCHES = (names.OPERATOR_PLUGIN, "gpu", "gpushare")  # the labels that these tools' guides have people set


class Switch(NamedTuple):
    """Commands that take a device plugin off a node, and that put it back."""

    off: str
    on: str


def on_nodes(nodes: Iterable[Object], policies: policy_set.PolicySet) -> dict[str, list[str]]:
    """By tool, the names of the nodes that it serves."""
    found: dict[str, list[str]] = {}
    for node in nodes:
        allocatable = node.get("status", {}).get("allocatable", {})
        served = [resource for resource, amount in allocatable.items() if amount != "0"]
        nvidia = "hami" if names.HAMI_NODE in node["metadata"].get("annotations", {}) else NVIDIA
        theirs = {resource for resource in served if not webhook.is_nvidia_resource(resource)}
        tools = {dialect.name for resource in theirs if (dialect := webhook.tool_of(resource, policies))}
        tools.update([nvidia] * (len(theirs) < len(served)))
        for tool in sorted(tools):
            found.setdefault(tool, []).append(node["metadata"]["name"])
    return found


def switches(node: Object, daemon_sets: Iterable[Object]) -> Iterator[Switch]:
    """One for each GPU plugin that may run on the node."""
    name, labels = node["metadata"]["name"], node["metadata"].get("labels", {})
    for plugin in filter(_is_gpu_plugin, daemon_sets):
        selector = plugin["spec"]["template"]["spec"].get("nodeSelector", {})
        if not selector.items() <= labels.items():
            continue
        if key := next((key for key in _SWITCHES if key in selector), None):
            off = "false" if key == names.OPERATOR_PLUGIN else "off"
            yield Switch(
                *(
                    shlex.join(["kubectl", "label", "node", name, f"{key}={value}", "--overwrite"])
                    for value in (off, selector[key])
                )
            )
        else:
            yield _by_affinity(plugin)


def _is_gpu_plugin(daemon_set: Object) -> bool:
    name, volumes = daemon_set["metadata"]["name"], daemon_set["spec"]["template"]["spec"].get("volumes", ())
    paths = (volume.get("hostPath", {}).get("path", "").rstrip("/") for volume in volumes)
    is_ours = daemon_set["metadata"].get("labels", {}).get("app.kubernetes.io/name") == "gpuslice"
    return (
        any(path.endswith("/device-plugins") for path in paths)
        and bool(_GPU_PLUGIN.search(name))
        and not is_ours
    )


def _by_affinity(plugin: Object) -> Switch:
    """Other pods may select by its labels too, so it is kept off moved nodes. That restarts its pods."""
    required = objects.REQUIRED_AFFINITY
    usual = plugin["spec"]["template"]["spec"].get("affinity", {}).get("nodeAffinity", {}).get(required)
    away = {"key": names.MOVED, "operator": "DoesNotExist"}
    terms = [
        {
            **term,
            "matchExpressions": [*(test for test in term.get("matchExpressions", ()) if test != away), away],
        }
        for term in (usual or {}).get("nodeSelectorTerms", [{}])
    ]
    patch = {
        "spec": {
            "template": {"spec": {"affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}}}}
        }
    }
    where = ["-n", plugin["metadata"]["namespace"], "daemonset", plugin["metadata"]["name"]]
    return Switch(shlex.join(["kubectl", "patch", *where, "--type=merge", "-p", json.dumps(patch)]), "")
