"""ResourceClaims as one more way of asking: what is refused, and that the rest equals its native twin."""

import json
import types

import hypothesis
import msgspec
import pytest
from click import testing
from hypothesis import strategies

from cli import main
from cli.diagnose import answers, facts
from gpuslice.api import names, objects, records
from tests import claims, fake_api
from tests.builders import GI, card
from tests.claims import MEMORY, MODEL, claim, request, template
from tests.cli.diagnose import test_why
from tests.docs import pages
from tests.extender.helpers import policies
from tests.webhook import helpers
from tests.webhook.helpers import container, pod
from tests.webhook.kueue import test_counting
from webhook.serve import claim_reader

NIC = {"name": "nic", "exactly": {"deviceClassName": "nic.example.com"}}
PLAIN = pod(container())


def admitted(*asked, subject=PLAIN, gate=True, **options):
    stored = [claims.store(its, gate=gate) for its in asked]
    return claims.admit(claims.using(subject, *asked), *stored, **options)


def refusal(subject, *stored, **fields):
    response = claims.respond(subject, *stored, **fields)
    assert not response["allowed"]
    return response["status"]["message"]


@pytest.mark.parametrize("make", [claim, template])
@pytest.mark.parametrize(
    ("asked", "devices", "words"),
    [
        ([request(memory=4096)], {}, "capacity.requests.memory: '4096' is not a size"),
        ([request(memory="4GB")], {}, "capacity.requests.memory"),
        ([request(exactly={"capacity": {}})], {}, "capacity has no requests"),
        ([request(core=150)], {}, "use `count` for more cards"),
        ([request(core="500m")], {}, "not a whole percent"),
        ([request(cores=30)], {}, "'core'"),
        ([request(exactly={"allocationMode": "All"})], {}, "write a count"),
        ([request(exactly={"adminAccess": True})], {}, "`exempt`"),
        ([{"name": "gpu", "firstAvailable": [request()["exactly"]]}], {}, "write `exactly`"),
        ([request(), NIC], {}, "request 'nic': it is for another class"),
        ([request(where=[f"{MODEL} == 'A' || {MODEL} == 'B'"])], {}, "cannot judge"),
        ([request(where=[f"!({MODEL} == 'A' && {MODEL} == 'B')"])], {}, "cannot judge"),
        ([request(where=[f"{MODEL}.matches('A10')"])], {}, "join with && only tests like"),
        ([request(where=[f"{MODEL} == 'A'", f"{MODEL} == 'B'"])], {}, "in [...]"),
        ([request(where=[f"{MEMORY}.isLessThan(quantity('80'))"])], {}, "check the unit"),
        ([request()], {"config": [{"opaque": {"driver": "gpuslice.io"}}]}, "takes no parameters"),
        ([request()], {"constraints": [{"matchAttribute": "gpuslice.io/numa"}]}, "constraints"),
    ],
)
def test_a_claim_that_cannot_be_served_is_refused_with_the_fix(make, asked, devices, words):
    message = refusal(subject := make(*asked, **devices))
    assert message.startswith(f"{subject['kind']} 'share': ")
    assert words in message


@pytest.mark.parametrize(
    ("expression", "select"),
    [
        (f"{MODEL} == 'NVIDIA A10'", {"models": ("NVIDIA A10",)}),
        (f'({MODEL} in ["A10", "L4",]) && device.driver == "gpuslice.io"', {"models": ("A10", "L4")}),
        (f"{MODEL} != 'T4' && {MODEL} != 'L4'", {"exclude_models": ("T4", "L4")}),
        ("device.attributes['gpuslice.io']['uuid'] == 'GPU-1'", {"uuids": ("GPU-1",)}),
        (f"{MEMORY}.compareTo(quantity('40Gi')) >= 0", {"min_memory_mib": 40 * GI}),
        (f"{MEMORY}.isGreaterThan(quantity('40Gi'))", {"min_memory_mib": 40 * GI + 1}),
        (f"{MEMORY}.compareTo(quantity('40Gi')) < 0", {"max_memory_mib": 40 * GI - 1}),
    ],
)
def test_a_selector_narrows_the_cards(expression, select):
    (ask,) = helpers.intent_of(admitted(template(request(where=[expression], memory="1Gi")))).containers[
        "app"
    ]
    assert ask.select == records.Selector(**select)


@hypothesis.settings(max_examples=120)
@hypothesis.given(
    make=strategies.sampled_from([claim, template]),
    gib=strategies.sampled_from([0, 1, 10, 20, 30, 90]),
    core=strategies.sampled_from([None, 0, 30, 100]),
    count=strategies.integers(1, 3),
    model=strategies.sampled_from(["", "A10", "H100"]),
    gate=strategies.booleans(),
    policy=strategies.sampled_from(
        [(), "quota: {memory: 24Gi}", "defaults: {core: 10}", "strategy: spread", "limits: {memory: 20Gi}"]
    ),
)
def test_a_claim_and_its_native_twin_get_the_same_cards_verdict_and_why(
    make, gib, core, count, model, gate, policy
):
    amounts = ({"memory": f"{gib}Gi"} if gib else {}) | ({} if core is None else {"core": core})
    asked = make(
        request(where=[f"{MODEL} == '{model}'"] if model else (), exactly={"count": count}, **amounts)
    )
    totals = {"memory": f"{gib * count}Gi"} if gib else {"memory_percent": 100 * count} if amounts else {}
    totals |= {} if core is None else {"core": core * count}
    totals |= {"cards": count} if count > 1 or not amounts else {}
    twin = pod(container(**totals), **({"models": model} if model else {}))

    def outcome(subject, *stored):
        nodes = test_why.node(card("a"), card("b")), test_why.node(card("c", 80 * GI, "A100"), name="node-2")
        cluster = test_why.Cluster(*nodes, policy=policy)
        cluster.run("neighbour", memory="8Gi", core=20)
        if not claims.respond(subject, *stored, policies=cluster.world.policies)["allowed"]:
            return "refused"
        made = claims.admit(subject, *stored, policies=cluster.world.policies)
        made["metadata"]["uid"] = "twin"
        found = msgspec.convert(made, facts.Pod)
        if (verdict := cluster.world.filter(found)).nodes:
            return cluster.world.place(found)
        known = facts.Facts(found, test_why.REFUSED, nodes, cluster.pods, cluster.world.policies)
        answer = answers.answer(known)
        plans = [[change.policy or change.command for change in plan.changes] for plan in answer.plans]
        return verdict.refused, answer.summary, answer.nearest, plans

    assert outcome(claims.using(PLAIN, asked), claims.store(asked, gate=gate)) == outcome(twin)


@pytest.mark.parametrize("policy", [(), ("defaults: {core: 10}",)])
@pytest.mark.parametrize(
    "asked", [request(), request(memory="4Gi", where=[f"{MODEL} == 'A10'"]), request(core=5)]
)
def test_a_second_admission_changes_nothing(asked, policy):
    stored, rules = claims.store(template(asked)), policies(*policy)
    once = admitted(template(asked), policies=rules)
    assert once["spec"]["schedulerName"] == names.CLAIMS_SCHEDULER
    assert claims.admit(once, stored, policies=rules) == once


def test_why_says_what_to_write_in_the_claim():
    cluster = test_why.Cluster(test_why.node(card("a")))
    cluster.run("neighbour", memory="8Gi")
    made = msgspec.convert(admitted(template(request(memory="20Gi", core=30))), facts.Pod)
    known = facts.Facts(made, test_why.REFUSED, cluster.nodes, cluster.pods, cluster.world.policies)
    (change,) = answers.answer(known).plans[0].changes
    assert (change.text, change.patch) == (
        "give container 'app' a claim with count: 1, memory: 16Gi, core: 30",
        None,
    )


def test_a_claim_that_the_webhook_never_saw_does_not_become_a_whole_card():
    dropped = claim(request())
    assert "may have dropped them" in refusal(claims.using(PLAIN, dropped), dropped)


def test_an_edit_of_the_amounts_is_refused_also_where_the_api_server_would_drop_it():
    old = claims.store(template(request(memory="4Gi")), gate=False)
    update = {"operation": "UPDATE", "oldObject": old}
    assert "cannot be changed" in refusal(template(request(memory="8Gi")), **update)
    again = claims.admit(template(request(memory="4Gi")), **update)
    assert again["spec"]["metadata"] == old["spec"]["metadata"]


def test_a_copy_of_a_stored_template_does_not_change_its_amounts_in_silence():
    copied = claims.store(template(request(memory="4Gi")), gate=False)
    assert "from the annotation" in claims.respond(copied)["warnings"][0]
    copied["spec"]["spec"]["devices"]["requests"][0]["name"] = "renamed"
    assert "amounts only for other requests" in refusal(copied)


def test_missing_claims_share_one_deadline(monkeypatch):
    api, now = fake_api.Server(), [0.0]
    clock = types.SimpleNamespace(monotonic=lambda: now[0], sleep=lambda pause: now.append(now.pop() + pause))
    monkeypatch.setattr(claim_reader, "time", clock)
    for name in "abcdefgh":
        entry = objects.PodClaim(name, resource_claim_name=name)
        assert claim_reader.read(api.client, "team", entry, began=0, patient=True) is None
    assert 0.5 < now[0] < 1


def test_a_job_in_a_queue_of_kueue_is_warned():
    stored = claims.store(template(request(memory="4Gi")))
    job = test_counting.workload("Job", claims.using(PLAIN, stored))
    assert "Kueue counts no" in str(claims.respond(job, stored)["warnings"])


def test_another_drivers_claim_is_left_alone():
    nic = claim(NIC, name="nic")
    assert claims.admit(nic) == nic
    assert admitted(nic)["spec"]["schedulerName"] == "default-scheduler"

    copied = pod(container(), scheduler=names.CLAIMS_SCHEDULER)
    assert admitted(nic, subject=copied)["spec"]["schedulerName"] == "default-scheduler"

    both = admitted(template(request(memory="4Gi")), nic)
    assert both["spec"]["resourceClaims"] == [{"name": "nic", "resourceClaimName": "nic"}]
    assert both["spec"]["containers"][0]["resources"]["claims"] == [{"name": "nic"}]
    assert both["spec"]["schedulerName"] == names.SCHEDULER
    assert helpers.intent_of(both).containers == {"app": (helpers.mib(4 * GI),)}
    assert claims.admit(both, nic) == both

    named = claims.store(claim(request(memory="4Gi")))
    assert "make it a template" in refusal(claims.using(PLAIN, named, nic), named, nic)


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ([], [], "no container uses request"),
        ([{"name": "share"}], [{"name": "share", "request": "a"}], "a share is one container's"),
        ([{"name": "share"}], [], "and another; give it one"),
        ([{"name": "share", "request": "c"}], [], "has no request 'c'"),
        ([{"name": "share", "request": "a"}], [{"name": "share", "request": "b"}], None),
    ],
)
def test_each_request_is_one_containers(first, second, words):
    stored = claims.store(claim(request("a", memory="1Gi"), request("b", memory="2Gi")))
    subject = claims.using(pod(container("one"), container("two")), stored)
    for member, uses in zip(subject["spec"]["containers"], (first, second), strict=True):
        member["resources"]["claims"] = uses
    if words:
        assert words in refusal(subject, stored)
    else:
        intent = helpers.intent_of(claims.admit(subject, stored))
        assert intent.containers == {"one": (helpers.mib(GI),), "two": (helpers.mib(2 * GI),)}


@pytest.mark.parametrize("own", [{"memory": "1Gi"}, {"other": {"aliyun.com/gpu-mem": "2"}}])
def test_a_container_that_asks_in_two_ways_is_refused(own):
    stored = claims.store(claim(request(memory="4Gi")))
    assert "keep one" in refusal(claims.using(pod(container(**own)), stored), stored)


def test_a_pod_whose_template_is_missing_is_let_in_with_a_warning():
    response = claims.respond(claims.using(PLAIN, template(request())))
    assert response["allowed"]
    assert "create it before its pods" in response["warnings"][0]


def test_explain_reads_claims_and_templates():
    def explain(*arguments, stdin=None):
        return testing.CliRunner().invoke(main.main, ["explain", *arguments], input=stdin)

    example = explain(str(pages.ROOT / "examples" / "claims" / "template.yaml"))
    assert example.exit_code == 0
    assert example.stdout in (pages.DOCS / "users" / "claims.md").read_text()
    misplaced = claim(request() | {"capacity": {"requests": {"memory": "4Gi"}}})
    for bad, words in ((claim(request(core=150)), "0 to 100"), (misplaced, "has no field 'capacity'")):
        result = explain("-", stdin=json.dumps(bad))
        assert (result.exit_code, words in result.output) == (1, True)
