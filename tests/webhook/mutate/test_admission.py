"""What admission does to the pod around the amounts."""

import pytest

from gpuslice.api import names, records
from policies.api import policy_set, schema
from tests.webhook import helpers

ALL_CARDS = {"name": names.VISIBLE_DEVICES, "value": "all"}
GREETING = {"name": "GREETING", "value": "hello"}


def test_every_kind_of_container_is_served():
    admitted = helpers.admit(
        helpers.pod(
            helpers.container("model", memory="2Gi"),
            helpers.container("proxy"),
            init=[helpers.container("warm", cards=1), helpers.container("embed", sidecar=True, core=10)],
        )
    )
    spec = admitted["spec"]
    assert spec["schedulerName"] == names.SCHEDULER
    assert helpers.intent_of(admitted).containers == {
        "warm": (helpers.part(100, 100),),
        "embed": (helpers.part(10, 10),),
        "model": (helpers.mib(2048),),
    }
    for container in (*spec["initContainers"], spec["containers"][0]):
        assert container["resources"]["limits"][names.SLOT] == "1"
        assert container["resources"]["requests"][names.SLOT] == "1"
        assert container["env"] == [helpers.bound(container["name"])]
    assert spec["containers"][1] == helpers.container("proxy", env=[helpers.VOID])


@pytest.mark.parametrize(("sidecar", "role"), [(False, "init container"), (True, "sidecar")])
def test_a_refusal_gives_the_role(sidecar, role):
    pod = helpers.pod(helpers.container(), init=[helpers.container("first", sidecar=sidecar, memory=1)])
    assert helpers.refusal(pod).startswith(f"{role} 'first'")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (None, [helpers.VOID]),
        ([], [helpers.VOID]),
        ([GREETING], [GREETING, helpers.VOID]),
        ([ALL_CARDS, GREETING, ALL_CARDS], [helpers.VOID, GREETING, helpers.VOID]),
        ([{"name": names.VISIBLE_DEVICES, "valueFrom": {"configMapKeyRef": {}}}], [helpers.VOID]),
    ],
)
def test_a_plain_pod_only_has_the_cards_hidden(before, after):
    admitted = helpers.admit(helpers.pod(helpers.container(env=before, memory=0)))
    assert admitted == helpers.pod(helpers.container(env=after, memory=0))


def test_a_container_of_nvidias_plugin_keeps_its_card():
    whole = {"nvidia.com/gpu": "1"}
    admitted = helpers.admit(helpers.pod(helpers.container(other=whole, env=[GREETING, helpers.VOID])))
    assert admitted == helpers.pod(helpers.container(other=whole, env=[GREETING]))


def test_a_copy_that_now_asks_gets_its_card():
    copy = helpers.admit(helpers.pod(helpers.container(env=[GREETING])))
    copy["spec"]["containers"][0]["resources"] = helpers.container(core=20)["resources"]
    admitted = helpers.admit(copy)
    assert admitted["spec"]["containers"][0]["env"] == [GREETING, helpers.bound()]
    assert helpers.intent_of(admitted).containers == {"app": (helpers.part(20, 20),)}


def test_a_copy_that_no_longer_asks_is_a_plain_pod():
    copy = helpers.admit(helpers.pod(helpers.container(core=20), placement="{}"))
    for side in copy["spec"]["containers"][0]["resources"].values():
        del side[names.CORE]
    admitted = helpers.admit(copy)
    assert admitted["metadata"]["annotations"] == {}
    assert admitted["spec"]["schedulerName"] == "default-scheduler"
    assert admitted["spec"]["containers"][0]["resources"] == {"limits": {}, "requests": {}}


def test_records_on_a_new_pod_are_not_believed():
    stale = records.encode(records.Intent({"app": (helpers.part(100, 100),)}))
    admitted = helpers.admit(helpers.pod(helpers.container(core=5, slot=9), intent=stale, placement="{}"))
    assert list(admitted["metadata"]["annotations"]) == [names.INTENT]
    assert helpers.intent_of(admitted).containers == {"app": (helpers.part(5, 5),)}
    assert admitted["spec"]["containers"][0]["resources"]["limits"][names.SLOT] == "1"


def test_overriding_the_user_comes_with_a_warning():
    pod = helpers.pod(helpers.container(core=5, env=[ALL_CARDS, GREETING, ALL_CARDS]), scheduler="volcano")
    assert helpers.admit(pod)["spec"]["containers"][0]["env"] == [helpers.bound(), GREETING, helpers.bound()]
    scheduler, variable = helpers.respond(pod)["warnings"]
    assert "volcano" in scheduler
    assert names.VISIBLE_DEVICES in variable


def test_two_containers_cannot_share_a_name():
    pod = helpers.pod(helpers.container(core=5), init=[helpers.container(core=50)])
    assert "name of its own" in helpers.refusal(pod)


def test_choices_are_folded_into_the_intent():
    pod = helpers.pod(
        helpers.container(core=5),
        models=" A10, l4 ,,A10",
        exclude_models="T4",
        uuids="GPU-aa,GPU-bb",
        exclude_uuids="GPU-bb",
        containers=" Apart ",
        strategy="spread",
    )
    intent = helpers.intent_of(helpers.admit(pod))
    assert intent.select == records.Selector(("A10", "l4"), ("T4",), ("GPU-aa", "GPU-bb"), ("GPU-bb",))
    assert (intent.arrangement, intent.strategy) == ("apart", "spread")


def test_blank_choices_choose_nothing():
    pod = helpers.pod(helpers.container(core=5), models="", containers=" ", strategy="")
    assert helpers.intent_of(helpers.admit(pod)) == records.Intent({"app": (helpers.part(5, 5),)})


@pytest.mark.parametrize(
    ("annotations", "words"),
    [
        ({"containers": "togther"}, [names.CONTAINERS, "togther", "'together'"]),
        ({"strategy": "zzz"}, [names.STRATEGY, "zzz", "binpack"]),
        ({"models": "A1*"}, [names.MODELS, "A1*", "A10,L4"]),
        ({"models": "A10;L4"}, ["A10;L4", "A10,L4"]),
        ({"models": "A" * 1000}, [names.MODELS, "too long"]),
        ({"models": "A10", "exclude_models": "a10"}, [names.EXCLUDE_MODELS, "every model"]),
        ({"exclude_uuids": "0,1"}, [names.EXCLUDE_UUIDS, "'0'", "gpuslice nodes -o wide"]),
        ({"uuids": "GPU-aa GPU-bb"}, ["GPU-aa GPU-bb", "comma"]),
        ({"uuids": "GPU-aa,AA"}, ["1 of the 2 cards", "'app'"]),
        ({"uuids": "GPU-aa,GPU-bb", "exclude_uuids": "bb"}, ["1 of the 2 cards", names.EXCLUDE_UUIDS]),
    ],
)
def test_a_bad_choice_refuses_only_a_gpu_pod(annotations, words):
    message = helpers.refusal(helpers.pod(helpers.container(cards=2), **annotations))
    assert [word for word in words if word not in message] == [], message
    assert helpers.respond(helpers.pod(helpers.container(), **annotations))["allowed"]


@pytest.mark.parametrize(
    ("rule", "choice", "namespace", "allowed"),
    [
        ("apart", "together", "team", False),
        ("together", "apart", "team", False),
        ("apart", "apart", "team", True),
        ("apart", "any", "team", True),
        ("any", "together", "team", True),
        ("apart", "together", "elsewhere", True),
    ],
)
def test_a_pod_may_not_contradict_its_policy(rule, choice, namespace, allowed):
    match = schema.PodMatch(namespaces=("team",), pod_labels={"tier": "online"})
    policies = policy_set.PolicySet([schema.PlacementPolicy(name="strict", match=match, containers=rule)])
    pod = helpers.pod(helpers.container(core=5), labels={"tier": "online"}, containers=choice)
    response = helpers.respond(pod, policies, namespace=namespace)
    assert response["allowed"] == allowed
    assert allowed or "policy 'strict'" in response["status"]["message"]


@pytest.mark.parametrize(
    ("written", "wanted"), [("", None), ("None", ()), ("PyTorch, jax,", ("pytorch", "jax"))]
)
def test_a_pod_chooses_the_frameworks_that_are_told_its_share(written, wanted):
    subject = helpers.pod(helpers.container(memory="1Gi"), frameworks=written)
    assert helpers.intent_of(helpers.admit(subject)).frameworks == wanted


@pytest.mark.parametrize(("written", "fix"), [("torch", "did you mean 'pytorch'?"), ("none,jax", "alone")])
def test_an_unknown_framework_is_refused(written, fix):
    assert fix in helpers.refusal(helpers.pod(helpers.container(memory="1Gi"), frameworks=written))
