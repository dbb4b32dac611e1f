"""`gpuslice resize` and the whole extender, over the fake API server."""

import time

import click
import pytest

from cli.maintenance import resize
from extender.scheduler import cycle
from gpuslice.api import names, records, usage_reports
from gpuslice.k8s import resource_quotas
from tests import builders, fake_api
from tests.builders import GI, ask
from tests.extender import helpers, served
from tests.extender.controllers import upkeep

POD = "/api/v1/namespaces/default/pods/nb"


def cluster(policy="", *, problem="", allocatable=None, labels=None, hard=None):
    """Pod `nb` has 8Gi of a card of 24Gi, and its neighbour 4Gi. The agent answers with `problem`."""
    api = upkeep.server(builders.node("n", 24 * GI, allocatable=allocatable), policy=policy)
    pod = upkeep.running(api, builders.pod(ask(8 * GI), name="nb", labels=labels), "n-0")
    upkeep.running(api, builders.pod(ask(4 * GI), name="neighbour"), "n-0")
    if hard:
        api.put(
            resource_quotas.PATH, {"metadata": {"name": "q", "namespace": "default"}, "spec": {"hard": hard}}
        )

    def agent(request):
        if request.path.startswith(f"{upkeep.LEASES}/n") and (
            asked := upkeep.read(api, "nb").record(records.Resize)
        ):
            check = usage_reports.ResizeCheck(pod.metadata.uid, asked.id, problem)
            upkeep.report(api, "n", usage_reports.Usage(resizes=(check,)), time.time())

    api.before, api.extender = agent, served.Served(api)
    return api


def to(api, gib):
    try:
        return resize.resize(api.client, upkeep.read(api, "nb"), None, gib * GI, served.HANG_SECONDS)
    except click.ClickException as error:
        return error.message


def placed(api):
    return upkeep.read(api, "nb").record(records.Placement).containers["main"][0].memory_mib // GI


def counted(api):
    claims = api.extender.service.ledger_page()["claims"]
    return next(its["cards"]["n-0"]["memoryMiB"] // GI for its in claims if its["pod"] == "default/nb")


def test_growth_takes_room_and_shrinking_gives_it_to_the_next_pod():
    api, large = cluster(), builders.pod(ask(16 * GI))
    assert "from 8Gi to 20Gi" in to(api, 20)
    assert api.extender.filter(builders.pod(ask(GI)))["NodeNames"] == []
    assert "from 20Gi to 3Gi" in to(api, 3)
    served.until(lambda: api.extender.filter(large)["NodeNames"] == ["n"])
    assert names.RESIZE not in upkeep.read(api, "nb").metadata.annotations
    served.until(lambda: len(upkeep.told(api, "Resized")) == 2)


@pytest.mark.parametrize(
    ("options", "most", "words"),
    [
        ({}, 20, "its card has only"),
        ({"policy": "CardPolicy\nreserve: 2Gi"}, 18, "its card has only"),
        ({"policy": "CardPolicy\novercommit: {memory: 2}"}, 24, "has 24Gi in all"),
        ({"policy": "PlacementPolicy\nlimits: {memory: 10Gi}"}, 10, "policy 'policy' allows 10Gi"),
        ({"policy": "PlacementPolicy\nquota: {memory: 15Gi}"}, 11, "over the quota of policy"),
        ({"policy": "Queue\nlimit: {memory: 16Gi}"}, 12, "over the limit of queue"),
        ({"hard": {f"requests.{names.MEMORY}": "17Gi"}}, 13, "exceeded quota: q"),
        ({"policy": "CardPolicy\nwithdraw: [n-0]"}, 8, "cordoned"),
        ({"labels": {names.KUEUE_ADMITTED: "main"}}, 8, "Kueue"),
    ],
)
def test_growth_stops_at_each_limit(options, most, words):
    api = cluster(**options)
    assert words in to(api, most + 1)
    assert placed(api) == 8
    served.until(lambda: counted(api) == 8)
    assert "Resized" in to(api, most)


def test_growth_is_refused_under_a_quota_in_another_tools_unit():
    api = cluster(hard={"requests.aliyun.com/gpu-mem": "100"})
    written = '{"containers": {"main": {"resources": {"aliyun.com/gpu-mem": "8"}}}}'
    api.patch(POD, {"metadata": {"annotations": {names.ASKED: written}}})
    assert "growth cannot be counted" in to(api, 9)
    assert "Resized" in to(api, 7)


def test_the_agents_objection_is_the_answer():
    api = cluster(problem="it uses more")
    assert (to(api, 2), placed(api)) == ("pod nb keeps its size: it uses more", 8)


def test_no_shrinking_below_the_request_where_the_kubelet_counts_it():
    api = cluster(allocatable={names.MEMORY: "24Gi"})
    assert "agent.nodeTotals" in to(api, 7)
    assert "Resized" in to(api, 12)
    assert "Resized" in to(api, 8)


def test_without_an_agent_the_command_takes_its_request_back():
    api = cluster()
    api.before = lambda _: None
    with pytest.raises(click.ClickException, match="did not answer"):
        resize.resize(api.client, upkeep.read(api, "nb"), None, GI, 0.1)
    assert (placed(api), upkeep.read(api, "nb").record(records.Resize)) == (8, None)


@pytest.mark.parametrize("lands", [False, True])
@pytest.mark.parametrize("gib", [2, 20])
def test_a_crash_in_mid_resize_leaves_the_old_size_or_the_new(gib, lands):
    api = cluster()
    api.fail(fake_api.CUT, "patch", POD, lands=lands)
    api.patch(
        POD,
        {"metadata": {"annotations": {names.RESIZE: records.encode(records.Resize("1", "main", gib * GI))}}},
    )
    served.until(lambda: api.sent("patch", POD))
    assert counted(api) >= placed(api)
    assert lands or counted(api) == max(gib, 8)  # the write might yet take effect
    served.until(lambda: placed(api) == (gib if lands else 8))

    api.extender.service.stop()
    api.extender = served.Served(api)
    api.recover()
    served.until(lambda: (placed(api), counted(api)) == (gib, gib))


@pytest.mark.parametrize("text", ["junk", '{"v":1,"id":"1","container":"other","memoryMiB":1}'])
def test_a_request_that_was_written_by_hand_gets_an_answer(text):
    api = cluster()
    api.patch(POD, {"metadata": {"annotations": {names.RESIZE: text}}})
    served.until(lambda: upkeep.read(api, "nb").record(records.Resized))
    assert upkeep.read(api, "nb").record(records.Resized).problem
    assert placed(api) == 8


@pytest.mark.parametrize("text", ["16", "", "1k", "-4Gi", "lots", "9Pi"])
def test_a_size_needs_its_unit(text):
    with pytest.raises(click.BadParameter, match="such as 16Gi"):
        resize.mib_of(text)


@pytest.mark.parametrize("status", [403, 500])
def test_a_pod_that_cannot_be_written_holds_up_no_other_and_a_refused_write_keeps_no_room(status):
    api = cluster()
    neighbour, agent = POD.replace("nb", "neighbour"), api.before
    uid = upkeep.read(api, "neighbour").metadata.uid

    def agrees(request):
        agent(request)
        if request.path.startswith(upkeep.LEASES) and not upkeep.read(api, "nb").record(records.Resize):
            upkeep.report(
                api, "n", usage_reports.Usage(resizes=(usage_reports.ResizeCheck(uid, "1", ""),)), time.time()
            )

    api.before = agrees
    api.fail(status, "patch", neighbour)
    asked = records.encode(records.Resize("1", "main", 16 * GI))
    api.patch(neighbour, {"metadata": {"annotations": {names.RESIZE: asked}}})
    served.until(lambda: len(api.sent("patch", neighbour)) > (status == 403))
    assert "Resized" in to(api, 7)
    assert ("Resized" in to(api, 20)) == (status == 403)


def test_kueues_admission_is_remembered_when_its_label_has_gone():
    api = upkeep.server(builders.node("n", 24 * GI))
    pod = builders.pod(ask(8 * GI), name="nb", labels={names.KUEUE_ADMITTED: "main"})
    world = helpers.World(builders.node("n", 24 * GI))
    world.scheduler.filter(pod, ["n"], 0)
    placement = world.scheduler.begin_bind(pod.metadata.uid, "n", 0)[1].placement
    pod.metadata.labels.clear()
    pod = upkeep.running(api, pod, "n-0")
    request = records.Resize("1", "main", 9 * GI)
    pod.metadata.annotations |= {
        names.PLACEMENT: records.encode(placement),
        names.RESIZE: records.encode(request),
    }
    world.scheduler.put_pod(pod)
    with pytest.raises(cycle.Refusal, match="Kueue"):
        world.scheduler.begin_resize(pod, request, 0)
