"""What people ask of the page, in Chromium, on a fake API server."""

import contextlib
import datetime
import functools
import time

import pytest
import yaml
from playwright.sync_api import expect

from cli.cluster import page_view
from cli.commands import ui
from cli.page import feed, server
from gpuslice.api import names, records, usage_reports
from tests import fake_api
from tests.cli.get.test_get import LEASES, NODES, PODS, POLICIES
from tests.cli.page import browsers
from tests.cli.page.browsers import MARKUP, expect_rows, figure
from tests.cli.page.test_blocked_workloads import REFUSAL, refuse

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("browser")]
browser, page = browsers.browser, browsers.page

GI = 1024
NAMESPACES, EVENTS = "/api/v1/namespaces", "/api/v1/events"
SMALL, LARGE = "GPU-33a10f00-small", "GPU-a1003bcd-large"
HOSTS = {SMALL: "small", LARGE: "a100-pool"}


def node(uuid, model, gi):
    inventory = records.encode(records.Inventory((records.Card(uuid, model, gi * GI, True),)))
    return {
        "metadata": {"name": HOSTS[uuid], "annotations": {names.INVENTORY: inventory}},
        "status": {"allocatable": {names.SLOT: "64", "pods": "110"}},
    }


def pod(key, gi, uuid=None, core=0):
    """It waits unless it has a card."""
    namespace, name = key.split("/")
    annotations = {names.INTENT: records.encode(records.Intent({"main": (records.Ask(gi * GI, core=core),)}))}
    spec = {"containers": [{"name": "main", "resources": {"limits": {names.SLOT: "1"}}}]}
    status = {"conditions": [{"type": "PodScheduled", "status": "False", "message": "no room"}]}
    if uuid:
        placement = records.Placement({"main": (records.Share(uuid, gi * GI, core),)})
        annotations[names.PLACEMENT] = records.encode(placement)
        spec["nodeName"], status = HOSTS[uuid], {"phase": "Running"}
    metadata = {"name": name, "namespace": namespace, "uid": name, "annotations": annotations}
    return {"metadata": metadata, "spec": spec, "status": status}


def report(api, uuid, *uses):
    usage = usage_reports.encode(usage_reports.Usage((uuid,), uses))
    metadata = {"name": HOSTS[uuid], "labels": {names.USAGE: "true"}, "annotations": {names.USAGE: usage}}
    api.put(LEASES, {"metadata": metadata, "spec": {"renewTime": datetime.datetime.now(datetime.UTC)}})


def use(uuid, name, gi, idle_minutes=0, **fields):
    since = int(time.time()) - idle_minutes * 60 if idle_minutes else 0
    return usage_reports.Use(uuid, uid=name, container="main", used_mib=gi * GI, idle_since=since, **fields)


def set_policies(api, *documents):
    text = yaml.safe_dump_all({"apiVersion": "gpuslice.io/v1"} | each for each in documents)
    metadata = {"name": "p", "uid": "p", "labels": {names.POLICY: "true"}}
    api.put(POLICIES, {"metadata": metadata, "data": {"p.yaml": text}})


@pytest.fixture
def api():
    made = fake_api.Server()
    made.put(NODES, node(SMALL, "NVIDIA A10", 24), node(LARGE, "NVIDIA A100-SXM4-80GB", 80))
    made.put(
        PODS,
        pod("team/lab", 4, SMALL),
        pod("team/train", 8, LARGE, core=30),
        pod("vision/detect", 24, LARGE, core=20),
    )
    report(made, SMALL, use(SMALL, "lab", 1, idle_minutes=90))
    report(made, LARGE, use(LARGE, "train", 6, used_core=25), use(LARGE, "detect", 20, idle_minutes=1))
    return made


@pytest.fixture
def visit(api, page):
    """Opens the page of a user whose namespace is `team`."""
    view = page_view.PageView(api.client, names.NAMESPACE, "team", check_seconds=0.1)
    why = functools.partial(ui.why, api.client, names.NAMESPACE)
    made = server.Server(0, feed.Feed(view, pause_seconds=0), why)
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(browsers.serving(made))

        def go(query=""):
            stack.callback(view.start().stop)
            page.goto(address + query)

        yield go


def test_teams_and_queues_are_ranked_and_the_figures_follow_the_filter(api, page, visit):
    api.put(NAMESPACES, {"metadata": {"name": "vision", "labels": {"unit": "eyes"}}})
    set_policies(
        api,
        {"kind": "Queue", "name": "eyes", "match": {"namespaceLabels": {"unit": "eyes"}}},
        {"kind": "Queue", "name": "absent", "match": {"namespaces": ["nobody"]}},
    )
    visit()
    expect_rows(page, "teams", "vision 24Gi 20Gi 0", "team 12Gi 7Gi 4Gi")
    expect_rows(page, "queues", "eyes vision 24Gi 20Gi 0", "(none) team 12Gi 7Gi 4Gi", "absent 0 0 0")
    expect(figure(page, "Granted")).to_have_text(["36Gi", "of 104Gi"])
    expect(page.locator(".compute")).to_contain_text(
        ["compute 50% granted25% busy", "compute 0% granted0% busy"]
    )

    page.get_by_role("link", name="team").click()
    expect(figure(page, "Granted")).to_have_text(["12Gi", "to 2 pods"])
    expect(figure(page, "In use").first).to_have_text("7Gi")
    expect(figure(page, "Idle").first).to_have_text("4Gi")
    expect_rows(
        page, "pods", "team/train a100-pool · card 0 8Gi 6Gi 0", "team/lab small · card 0 4Gi 1Gi 4Gi"
    )

    report(api, LARGE, use(LARGE, "train", 6, core_known=False))
    expect(figure(page, "Idle").first).to_have_text("≥ 4Gi")
    page.select_option("#namespace", "vision")
    expect_rows(page, "teams", "vision 24Gi unknown unknown")
    expect(page.locator(".compute")).to_contain_text("? busy")


def test_the_change_to_make_is_worked_out_only_for_the_pod_that_is_opened(api, page, visit):
    api.put(PODS, pod("team/late", 50), pod("team/later", 60))
    visit()
    expect(page.locator("#waiting li")).to_have_count(2)
    page.get_by_role("button", name="What to change").first.click()
    expect(page.locator(".advice h3").first).to_have_text("Smallest change, to run on a100-pool")
    api.put(PODS, pod("team/latest", 70))
    expect(page.locator("#waiting li")).to_have_count(3)
    assert [request.path for request in api.sent("get", "*/pods/*")] == [f"{NAMESPACES}/team/pods/late"]
    page.reload()
    expect(page.locator(".advice code")).to_contain_text(["kubectl delete pod -n team train"])


def test_a_workload_that_a_quota_blocks_is_shown_until_it_has_its_pods(api, page, visit):
    owner = {"kind": "Deployment", "name": "serve", "controller": True}
    refuse(api, "ReplicaSet", "serve-1", {"replicas": 2}, message=REFUSAL + MARKUP, ownerReferences=[owner])
    visit()
    expect(page.locator("#blocked b")).to_have_text("team/serve")
    expect(page.locator("#blocked li")).to_contain_text(f"Deployment cannot create 2 pods{REFUSAL}{MARKUP}")
    expect(figure(page, "Waiting pods").last).to_contain_text("1 workload blocked")
    api.patch("/apis/apps/v1/namespaces/team/replicasets/serve-1", {"status": {"replicas": 2}})
    expect(page.locator("#blocked")).to_be_hidden()


def test_back_and_forward_step_through_the_filters_and_the_open_card(api, page, visit):
    def shows(namespace, card, search=""):
        expect(page.locator("#namespace")).to_have_value(namespace)
        expect(page.locator("#q")).to_have_value(search)
        expect(page.locator("#teams tbody th")).to_have_text([namespace] if namespace else ["vision", "team"])
        expect(page.locator("#details h2:visible")).to_have_text([f"{card} · card 0"] if card else [])

    api.put(PODS, pod("team/late", 50))
    visit()
    page.select_option("#namespace", "team")
    figure(page, "Waiting pods").get_by_role("link").click()
    page.select_option("#namespace", "vision")
    page.locator(".card").click()
    page.locator("#q").press_sequentially("det")
    page.reload()
    steps = [
        ("vision", "a100-pool", "det"),
        ("vision", "a100-pool"),
        ("vision", ""),
        ("team", ""),
        ("team", ""),
        ("", ""),
    ]
    for move, order in ((page.go_back, steps), (page.go_forward, steps[::-1])):
        shows(*order[0])
        for step in order[1:]:
            move()
            shows(*step)


def test_colours_differ_and_outlast_a_reload(api, page, visit):
    def colours():
        expect(page.locator("#namespaces li")).to_have_count(8)
        return page.locator("#namespaces .swatch").evaluate_all("all => all.map((each) => each.className)")

    visit()
    expect(page.locator("#namespaces li")).to_have_count(2)
    api.put(PODS, *(pod(f"{name}/{name}", 1, SMALL) for name in "abcdef"))
    before = colours()
    page.reload()
    assert (colours(), len(set(before))) == (before, 8)


def test_free_is_what_a_pod_could_get(api, page, visit):
    def free(largest, in_all, problems):
        expect(figure(page, "Largest free share")).to_have_text([largest, f"{in_all} free in all"])
        expect(figure(page, "Problems").first).to_have_text(problems)

    large = {"kind": "CardPolicy", "name": "large", "match": {"models": ["A100"]}}
    visit()
    free("48Gi", "68Gi", "0")
    set_policies(api, large | {"overcommit": {"memory": 2}})
    free("80Gi", "148Gi", "0")
    set_policies(api, large | {"maxContainers": 2})
    free("20Gi", "20Gi", "0")
    api.remove(f"{POLICIES}/p")
    api.patch(f"{NODES}/small", {"spec": {"unschedulable": True}})
    free("48Gi", "48Gi", "1")
    api.patch(f"{NODES}/a100-pool", {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}})
    free("0", "0", "2")
    expect(page.locator("#map .fault")).to_contain_text(["NotReady", "cordoned"])
    expect(page.locator("#map")).not_to_contain_text("free")


def test_a_tenant_sees_their_pods_first_and_no_unknown_as_zero(api, page, visit):
    for path in (NODES, PODS, LEASES, POLICIES, NAMESPACES, EVENTS):
        api.fail(403, path=path)
    page.set_viewport_size({"width": 900, "height": 600})
    visit()
    expect_rows(
        page,
        "pods",
        f"team/train a100-pool · {LARGE} 8Gi unknown unknown",
        f"team/lab small · {SMALL} 4Gi unknown unknown",
    )
    expect(page.locator("#pods tbody")).to_be_in_viewport(ratio=1)
    values = page.locator("#summary .value")
    expect(values).to_have_text(["unknown", "12Gi", "unknown", "unknown", "unknown", "0", "unknown"])
    expect(figure(page, "Waiting pods").last).to_have_text("none in team")
    page.goto(f"{page.url}?namespace=vision")
    expect(values).to_have_text(["unknown"] * 7)


def test_the_header_is_live_only_while_the_api_server_answers(api, page, visit, monkeypatch):
    status = page.locator("#status")
    api.fail(fake_api.CUT)
    visit()
    expect(status).to_have_text("Out of date")
    expect(page.locator("#summary .value")).to_have_text(["unknown"] * 7)
    api.recover()
    expect(status).to_have_text("Live")

    monkeypatch.setattr(page_view, "_PATIENCE_SECONDS", 0.1)
    api.fail(fake_api.HANG)  # the watches stay open, and hear nothing
    expect(status).to_have_text("Out of date")
    expect(page.locator("#stale")).to_be_visible()
    expect(page.locator(".card")).to_have_count(2)
    monkeypatch.undo()
    api.recover()
    expect(status).to_have_text("Live")


def test_the_search_takes_whole_words_of_models_and_no_scraps_of_uuids(page, visit):
    visit()
    for query, found in (
        ("a10", ["small"]),
        ("A100-sxm4", ["a100-pool"]),
        ("3", []),
        ("33a10f", ["small"]),
        (LARGE, ["a100-pool"]),
        ("(", []),
        ("nvidia TRAI", ["a100-pool"]),
    ):
        page.fill("#q", query)
        expect(page.locator(".node h3")).to_have_text(found)
