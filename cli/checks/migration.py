"""Checks what another GPU tool has left in the cluster: its plugins and its quotas."""

from collections.abc import Iterator

import msgspec

from cli.checks import facts
from cli.migration import quotas, tools
from gpuslice.text import spelling
from policies.api import policy_set
from policies.cache import snapshot, store


def other_tools(known: facts.Facts) -> Iterator[facts.Finding]:
    arguments = [word for container in known.containers("webhook") for word in container.get("args", ())]
    nodes, policies = known.all("nodes"), _policies(known)
    serving = tools.on_nodes(nodes, policies)
    for tool, its_nodes in serving.items():
        where = f"{tool} serves {spelling.listing(its_nodes, 3)}"
        if "--migration" in arguments:
            yield facts.ok(f"{where}. Its pods are left alone, except in namespaces that have moved.")
        elif tool != tools.NVIDIA or policies.settings.take_over_nvidia_gpu:
            text = f"{where}, but once gpuslice has a card it takes that tool's new pods in every namespace."
            yield facts.warning(
                text, "Set the Helm value migration.enabled, and run `gpuslice migrate plan`."
            )
    if "--migration" in arguments and not serving:
        text = "No other tool serves a node, so its pods will wait in any namespace that has not moved."
        yield facts.warning(text, "If the move is complete, set the Helm value migration.enabled to false.")


def old_quotas(known: facts.Facts) -> Iterator[facts.Finding]:
    for gap in quotas.gaps(known.all("quotas"), known.all("nodes"), _policies(known)):
        text = f"In namespace {gap.namespace}, a request in gpuslice's own words gets past {gap.limits}."
        yield facts.fault(text, f"Add this policy, with any other rules that apply there: {gap.policy_text}")


def _policies(known: facts.Facts) -> policy_set.PolicySet:
    config_maps = (msgspec.convert(item, store.ConfigMap) for item in known.all("policies"))

    def labels_of(name: str) -> dict[str, str]:
        every = (item["metadata"] for item in known.all("namespaces"))
        return next((dict(found.get("labels", {})) for found in every if found["name"] == name), {})

    return policy_set.PolicySet(snapshot.in_force({}, config_maps).current.all, look_up=labels_of)
