"""Makes a pod of the soak ask with ResourceClaims in place of resources."""

from collections.abc import Iterable

from bench.soaking import checker
from bench.support import scale
from gpuslice.api import names
from gpuslice.dra import resource_claims
from gpuslice.k8s import kube

PATH = f"{resource_claims.API}/namespaces/default/resourceclaims"


def create_templates(api: kube.Client, shapes: Iterable[tuple[int, int]]) -> None:
    """A shape is MiB and core."""
    for mib, core in shapes:
        spec = {"spec": scale.claim_spec(f"{mib}Mi", core)}
        api.create(f"{PATH[:-1]}templates", {"metadata": {"name": f"{mib}mi-{core}"}, "spec": spec})


def convert(pod: scale.Manifest) -> None:
    """Each container gets a claim of its own name."""
    spec = pod["spec"]
    spec["resourceClaims"] = []
    for container in (*spec["initContainers"], *spec["containers"]):
        name, limits = container["name"], container["resources"].pop("limits")
        template = f"{limits[names.MEMORY].lower()}-{limits[names.CORE]}"
        spec["resourceClaims"].append({"name": name, "resourceClaimTemplateName": template})
        container["resources"]["claims"] = [{"name": name}]


def was_missed(pod: checker.Pod) -> bool:
    """It was created while the webhook was away. It waits, and its owner is told to create it again."""
    return names.INTENT not in pod["metadata"]["annotations"]
