"""The two rules of the webhook's manifest, as a real API server evaluates them."""

import pytest

from deploy.local import cluster, messages
from gpuslice.api import names
from gpuslice.k8s import kube
from tests.cluster import injector, workspace
from tests.webhook import helpers
from webhook import dialects

PLAIN_PODS = {
    "no resources": helpers.pod({"name": "app", "image": "local/box:1"}),
    "requests only": helpers.pod(helpers.container() | {"resources": {"requests": {"cpu": "1"}}}),
    "zeros": helpers.pod(helpers.container(memory="0Gi"), init=[helpers.container("first", cards="0.0")]),
    "a copied intent": helpers.pod(helpers.container(), intent="{}"),
}
GPU_PODS = {
    "app container": helpers.pod(helpers.container("proxy"), helpers.container(cards="0.5")),
    "init container": helpers.pod(helpers.container(), init=[helpers.container("first", memory="1.1Gi")]),
    "a copied intent": helpers.pod(helpers.container(core=1000), intent="{}"),
}


@pytest.fixture(scope="module")
def control_plane():
    try:
        with cluster.running(cluster.Options(node=False)) as started:
            yield started
    except messages.Unavailable as error:
        pytest.skip(f"the local cluster cannot run here: {error}")


@pytest.fixture
def webhook_down(control_plane):
    control_plane.kill("webhook")
    yield
    control_plane.start("webhook")
    control_plane.wait_ready()


def create(control_plane, pod, namespace="default"):
    body = pod | {"metadata": pod["metadata"] | {"namespace": namespace}}
    return control_plane.api.create(f"/api/v1/namespaces/{namespace}/pods", body, {"dryRun": "All"})


@pytest.mark.parametrize("pod", GPU_PODS.values(), ids=GPU_PODS)
def test_a_gpu_pod_is_admitted_and_a_copy_of_it_stays_the_same(control_plane, pod):
    admitted = create(control_plane, pod)
    assert helpers.intent_of(admitted) == helpers.intent_of(helpers.admit(pod))
    assert helpers.patch_of(helpers.respond(admitted)) == []


@pytest.mark.parametrize("pod", PLAIN_PODS.values(), ids=PLAIN_PODS)
def test_a_plain_pod_has_the_cards_hidden(control_plane, pod):
    admitted = create(control_plane, pod)
    assert admitted["spec"]["containers"][0]["env"] == [helpers.VOID]
    assert names.INTENT not in admitted["metadata"].get("annotations", {})


def test_the_label_of_a_gpu_pod_does_not_get_a_plain_one_past_the_webhook(control_plane):
    assert create(control_plane, GPU_PODS["app container"])["metadata"]["labels"] == {names.GPU_POD: "true"}
    admitted = create(control_plane, helpers.pod(helpers.container(), labels={names.GPU_POD: "no"}))
    assert admitted["spec"]["containers"][0]["env"] == [helpers.VOID]
    assert "labels" not in admitted["metadata"]


def test_our_own_plain_pods_are_left_alone(control_plane):
    assert "env" not in create(control_plane, PLAIN_PODS["zeros"], names.NAMESPACE)["spec"]["containers"][0]


def test_a_refusal_reaches_the_user(control_plane):
    with pytest.raises(kube.ApiError, match=r"container 'app'.*: 4k .*did you mean 4000Mi"):
        create(control_plane, helpers.pod(helpers.container(memory=4000)))


@pytest.mark.usefixtures("webhook_down")
def test_only_gpu_pods_need_the_webhook(control_plane):
    for pod in PLAIN_PODS.values():
        assert "env" not in create(control_plane, pod)["spec"]["containers"][0]
    for pod in GPU_PODS.values():
        with pytest.raises(kube.ApiError, match=r"failed calling webhook .gpu-pods"):
            create(control_plane, pod)
    # Validation comes after admission, so reaching it shows that the condition did not trip.
    with pytest.raises(kube.ApiError, match=r"spec\.containers: Required value"):
        create(control_plane, helpers.pod())


def test_containers_that_a_later_webhook_injects_are_handled(control_plane, tmp_path):
    added = [helpers.container("mesh", env=[{"name": names.VISIBLE_DEVICES, "value": "all"}])]
    added.append(helpers.container("profiler", memory="1Gi"))

    def injected(pod):
        admitted = create(control_plane, pod)
        return len(admitted["spec"]["containers"]) == 3 and admitted

    with injector.injecting(control_plane.api, tmp_path, added):
        for pod, asking in (
            (helpers.pod(helpers.container()), {"profiler"}),
            (helpers.pod(helpers.container(core=5)), {"app", "profiler"}),
            (helpers.pod(helpers.container(), request="memory=2Gi"), {"app", "profiler"}),
        ):
            admitted = workspace.until(lambda pod=pod: injected(pod), "the injector")
            assert set(helpers.intent_of(admitted).containers) == asking
            assert admitted["spec"]["containers"][1]["env"] == [helpers.VOID]
            assert admitted["spec"]["containers"][2]["resources"]["limits"][names.SLOT] == "1"
    workspace.until(lambda: not injected(PLAIN_PODS["zeros"]), "the injector to go")


@pytest.mark.usefixtures("webhook_down")
def test_every_way_of_asking_fails_closed(control_plane):
    asking = [helpers.pod(helpers.container(other={name: "1"})) for name in (*dialects.RESOURCES, names.SLOT)]
    for key in (*dialects.ANNOTATIONS, names.REQUEST):
        asking.append(
            helpers.pod(helpers.container()) | {"metadata": {"name": "a", "annotations": {key: "1"}}}
        )
    for pod in asking:
        with pytest.raises(kube.ApiError, match=r"failed calling webhook .gpu-pods"):
            create(control_plane, pod)
    assert create(control_plane, helpers.pod(helpers.container(other={"nvidia.com/gpu": "1"})))


@pytest.mark.usefixtures("webhook_down")
def test_during_a_migration_another_tools_pod_needs_the_webhook_only_where_it_has_moved(control_plane):
    api, path = control_plane.api, names.WEBHOOK_CONFIGURATIONS[0]
    usual, theirs = api.get(path)["webhooks"], helpers.pod(helpers.container(other={"a.io/mem": "900"}))
    values = (
        "--set=migration.enabled=true",
        '--set-json=settings.resourceNames={"nvidia.com/gpumem": "a.io/mem"}',
    )
    rendered = (item for item in control_plane.render_chart(*values) if item["kind"].startswith("Mutating"))
    rules = [rule | {"clientConfig": usual[0]["clientConfig"]} for rule in next(rendered)["webhooks"]]
    api.create("/api/v1/namespaces", {"metadata": {"name": "moved", "labels": {names.MOVED: "true"}}})

    def refusal(pod, namespace):
        try:
            return create(control_plane, pod, namespace) and ""
        except kube.ApiError as error:
            return str(error)

    api.patch(path, {"webhooks": rules})
    try:
        workspace.until(lambda: 'webhook "moved-pods' in refusal(theirs, "moved"), "the new rules")
        kai = helpers.pod(helpers.container()) | {
            "metadata": {"name": "a", "annotations": {"gpu-fraction": "0.5"}}
        }
        for pod in (
            theirs,
            kai,
            *(helpers.pod(helpers.container(other={name: "1"})) for name in dialects.RESOURCES),
        ):
            assert refusal(pod, "default") == ""
            assert 'webhook "moved-pods' in refusal(pod, "moved")
        assert 'webhook "gpu-pods' in refusal(GPU_PODS["app container"], "default")
    finally:
        api.patch(path, {"webhooks": usual})
