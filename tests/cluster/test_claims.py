"""ResourceClaims on the real kubelet: from the chart with the feature gate, and as processes without it."""

import contextlib
import json
import sys

import pytest

from deploy.local import cluster as local_cluster
from deploy.local import layout
from gpuslice.api import names
from gpuslice.dra import resource_claims, resource_slices
from gpuslice.k8s import kube
from tests import claims, lanes
from tests.claims import claim, request, template
from tests.cluster.test_doctor import doctor
from tests.cluster.test_upkeep import gpuslice
from tests.cluster.workspace import container, phase, pod, record, until

pytestmark = pytest.mark.long

CARDS = [{"model": "NVIDIA A10", "memory": "24Gi", "uuid": f"GPU-{n}"} for n in range(2)]


@pytest.fixture(scope="module", params=["gate on", "gate off"])
def cluster(request):
    gate = request.param == "gate on"
    options = local_cluster.Options(cards=CARDS, claims=True, claims_gate=gate, chart=gate, kubelet="real")
    with lanes.running(options) as started:
        started.gate = gate
        until(lambda: started.api.get(resource_slices.PATH)["items"], "the slice")
        yield started


def add(space, subject):
    plural = f"{subject['kind'].lower()}s"
    return space.api.create(f"{resource_claims.API}/namespaces/{space.name}/{plural}", subject)


def user(name, *asked, **spec):
    return claims.using(pod(name, container(), terminationGracePeriodSeconds=1, **spec), *asked)


def stored(space):
    found = space.api.get(f"{resource_claims.API}/namespaces/{space.name}/resourceclaims")["items"]
    return {its["metadata"]["name"]: its for its in found}


def results(found):
    return found["status"].get("allocation", {}).get("devices", {}).get("results", [])


def is_in_pod_resources(cluster, claim_name):
    """The kubelet's answer is searched undecoded, since gpuslice declares no field for claims in it."""
    script = (
        "import grpc; socket = grpc.insecure_channel('unix:/var/lib/kubelet/pod-resources/kubelet.sock');"
        f"assert {claim_name.encode()!r} in socket.unary_unary('/v1.PodResourcesLister/List')(b'')"
    )
    return cluster.processes.succeeds("pod-resources", [sys.executable, "-c", script])


def test_claims_and_native_requests_share_the_cards_and_a_deleted_pod_frees_its_claim(space):
    named, pair = (
        claim(request(memory="20Gi", core=30)),
        template(request(memory="2Gi", exactly={"count": 2}), name="pair"),
    )
    add(space, named)
    add(space, pair)
    first, second, native = space.run(
        user("first", named), user("pair", pair), pod("native", container(memory="20Gi"))
    )
    ((card, *amounts),) = space.check_placement(first)["main"]
    assert amounts == [20480, 30]
    assert sorted(space.check_placement(second)["main"]) == [("GPU-0", 2048, 0), ("GPU-1", 2048, 0)]
    assert space.check_placement(native)["main"][0][0] != card
    (result,) = results(stored(space)["share"])
    assert (result["pool"], result["device"]) == (layout.NODE, card.lower())
    assert result.get("consumedCapacity") == (
        {"memory": "20Gi", "core": "30"} if space.cluster.gate else None
    )
    assert is_in_pod_resources(space.cluster, "share")

    add(space, large := template(request(memory="8Gi"), name="large"))
    space.create(user("claimer", large), pod("twin", container(memory="8Gi")), user("next", named))
    assert "is in use by pod first" in space.why_waiting("next")
    assert space.why_waiting("claimer").split("). ")[0] == space.why_waiting("twin").split("). ")[0]
    whys = [gpuslice(space, "why", name, "-n", space.name).replace(name, "") for name in ("claimer", "twin")]
    assert whys[0].splitlines()[:2] == whys[1].splitlines()[:2]
    assert "is in use by pod first" in gpuslice(space, "why", "next", "-n", space.name)
    for name in ("claimer", "twin", "first", "pair"):
        space.delete(name)
    assert space.check_placement(*space.wait("next"))["main"][0][:2] == (card, 20480)
    space.delete("next")
    until(
        lambda: stored(space).keys() == {"share"} and not results(stored(space)["share"]),
        "the claims to be free",
    )
    until(lambda: [its["pod"] for its in space.ledger()] == [f"{space.name}/native"], "the ledger")

    space.api.delete(resource_claims.path(space.name, "share"))
    until(lambda: not stored(space), "the claim to go")


def test_a_bad_claim_is_refused_and_doctor_knows_the_gate(space):
    refused = space.apply(template(request(memory=4096)), check=False)
    assert "write one such as 4Gi" in refused.stderr
    for _ in range(2):
        space.apply(template(request(memory="4Gi")))
    assert space.apply(template(request(memory="8Gi")), check=False).returncode
    found = doctor(space.cluster.kubeconfig)
    assert found.exit_code == 0, found.output
    assert (
        "ResourceClaims are served" if space.cluster.gate else "DRAConsumableCapacity is off"
    ) in found.output


def test_a_pod_that_the_webhook_missed_is_never_bound_and_a_wrong_allocation_never_starts(space):
    add(space, named := claim(request(memory="4Gi")))
    with webhook_away(space):
        space.create(user("missed", named))
    until(lambda: "create the pod again" in json.dumps(space.pods()["missed"]["status"]), "the reason")
    assert "nodeName" not in space.pods()["missed"]["spec"]
    assert not results(stored(space)["share"])

    # As someone would who passes for the extender.
    missed = space.pods()["missed"]["metadata"]
    result = {"request": "gpu", "driver": names.DRA_DRIVER, "pool": layout.NODE, "device": "gpu-0"}
    status = {
        "allocation": {"devices": {"results": [result]}},
        "reservedFor": [{"resource": "pods", "name": "missed", "uid": missed["uid"]}],
    }
    space.api.patch(
        f"{resource_claims.path(space.name, 'share')}/status",
        {"status": status},
        {"fieldManager": "gpuslice"},
    )
    until(lambda: "is not its pod's placement" in str(space.warnings()), "the agent's refusal")
    assert phase(space.pods()["missed"]) == "Pending"


@contextlib.contextmanager
def webhook_away(space):
    """Its rules call a path that is not served, which the API server takes as it does a failed call."""
    path = names.WEBHOOK_CONFIGURATIONS[0]
    rules = space.api.get(path)["webhooks"]

    def is_admitted():
        with contextlib.suppress(kube.ApiError):
            return space.api.create(space.path, pod("probe", container(memory="1Gi")), {"dryRun": "All"})

    space.api.patch(path, {"webhooks": json.loads(json.dumps(rules).replace("/mutate", "/absent"))})
    try:
        until(lambda: not is_admitted(), "the webhook to be away")
        yield
    finally:
        space.api.patch(path, {"webhooks": rules})
        until(is_admitted, "the webhook")


def test_a_nics_claim_beside_ours_is_allocated_by_kubernetes(space):
    space.cluster.add_node(
        "node-2", [{"model": "NVIDIA L4", "memory": "24Gi"}]
    )  # its kubelet prepares no claim
    selector = {"cel": {"expression": "device.driver == 'nic.example.com'"}}
    space.api.create(
        f"{resource_claims.API}/deviceclasses",
        {"metadata": {"name": "nic"}, "spec": {"selectors": [selector]}},
    )
    pool = {"name": "node-2", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "nic.example.com", "nodeName": "node-2", "pool": pool, "devices": [{"name": "eth9"}]}
    space.api.create(resource_slices.PATH, {"metadata": {"name": "nic"}, "spec": spec})
    nic = claim({"name": "nic", "exactly": {"deviceClassName": "nic"}}, name="nic")
    add(space, nic)
    add(space, ours := template(request(memory="4Gi")))
    (both,) = space.run(user("both", ours, nic))
    assert both["spec"]["nodeName"] == "node-2"
    assert record(both, names.PLACEMENT)["containers"]["main"][0]["memoryMiB"] == 4096
    assert {name: [its["device"] for its in results(found)] for name, found in stored(space).items()} == {
        "nic": ["eth9"]
    }
