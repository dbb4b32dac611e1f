"""`gpuslice ui` in Chromium: on a real cluster, and on made-up ones for what is slow to bring about."""

import contextlib
import json
import re
import threading
import urllib.parse

import pytest
import yaml
from playwright.sync_api import expect

from bench import page as browsing
from cli.cluster import model
from cli.page import feed, server
from deploy.local.gpu_node import devices
from gpuslice.api import names, records
from tests.cli.page import browsers
from tests.cli.page.browsers import MARKUP, expect_rows, figure
from tests.cluster.workspace import container, pod, until, workload

pytestmark = pytest.mark.long
browser, page = browsers.browser, browsers.page


@pytest.fixture(scope="module")
def url(browser, cluster):
    with browsing.serving(cluster.kubeconfig) as address:
        yield address


def focused(page):
    return page.locator(":focus")


def test_pods_come_and_go_without_a_reload_and_are_filtered(page, url, space):
    page.goto(url)
    expect(page.locator("#status")).to_have_text("Live")
    page.evaluate("window.sameDocument = true")
    total = page.locator(".card").count()

    space.create(pod("newcomer", container(memory="3Gi"), annotations={names.MODELS: "T4"}))
    card = page.locator(".card", has_text="newcomer")
    expect(card).to_contain_text("3Gi / 16Gi")
    card.locator(".slice").click()
    expect(page.locator("#details .picked")).to_contain_text(f"{space.name}/newcomer")
    assert page.evaluate("window.sameDocument")

    page.select_option("#namespace", space.name)
    expect(page.locator(".card")).to_have_count(1)
    page.select_option("#model", "NVIDIA A10")
    expect(page.locator("#empty")).to_have_text("No card passes the filters.")
    page.click("#clear")
    expect(page.locator(".card")).to_have_count(total)
    page.fill("#q", "NEWCOM")
    page.reload()
    expect(page.locator(".card")).to_have_text([re.compile("newcomer")])
    expect(page.locator("#q")).to_have_value("NEWCOM")

    space.delete("newcomer", force=True)
    expect(page.locator(".card")).to_have_count(0)


@pytest.mark.usefixtures("real_kubelet")
@pytest.mark.skipif(not devices.are_available(), reason="the cards' device nodes need virtual consoles")
def test_a_team_sees_what_it_uses_with_an_attached_share_and_what_holds_it_back(page, url, space):
    space.use_cards("8Gi")
    space.run(
        pod("notebook", container(), annotations={names.ATTACHABLE: "true"}),
        pod("trainer", container(script="exec use-gpu 2048 9999 40", memory="3Gi")),
    )
    space.cluster.kubectl("gpuslice", "attach", "notebook", "-n", space.name, "--memory=2Gi")
    use = f"use-gpu 1024 9999 5 {space.cluster.inventory().cards[0].uuid} >/dev/null 2>&1 &"
    space.cluster.kubectl("exec", "-n", space.name, "notebook", "--", "sh", "-c", use)
    space.create(pod("late", container(memory="4Gi")))
    space.why_waiting("late")

    quota = {"metadata": {"name": "gpus"}, "spec": {"hard": {f"requests.{names.MEMORY}": "1Gi"}}}
    space.api.create(f"{space.root}/resourcequotas", quota)
    until(lambda: space.api.get(f"{space.root}/resourcequotas/gpus")["status"], "the quota to be counted")
    space.apply(workload("Deployment", pod("serve", container(memory="2Gi"))))

    page.goto(f"{url}?namespace={space.name}")
    page.get_by_role("button", name="What to change").click()
    expect(page.locator(".advice")).to_contain_text("Smallest change, to run on node-1")
    expect(page.locator("#blocked li")).to_contain_text(
        re.compile("serve.*This Deployment cannot create 1 pod.*exceeded quota: gpus")
    )
    expect_rows(
        page,
        "pods",
        re.compile(r"trainer.*\s3Gi\s+2Gi\s+0", re.DOTALL),
        re.compile(r"notebook.*attached\s+2Gi\s+1Gi\s+0", re.DOTALL),
    )
    expect_rows(page, "teams", f"{space.name} 5Gi 3Gi 0")
    expect(figure(page, "Granted")).to_have_text(["5Gi", "to 2 pods"])
    expect(page.locator(".card .compute")).to_contain_text("45% busy")


def test_markup_stays_text(page, url, space):
    space.use_cards({"model": MARKUP, "memory": "8Gi"})
    marked = {names.MODELS: MARKUP}
    space.create(pod("late", container(memory="1Gi"), annotations=marked, nodeSelector={"no": "node"}))
    page.goto(f"{url}?{urllib.parse.urlencode({'model': MARKUP})}")
    late = page.locator("#waiting li", has_text=f"kubectl gpuslice why -n {space.name} late")
    expect(late.locator(".asks")).to_contain_text(MARKUP)
    expect(late.locator(".reason")).to_contain_text("selector")
    page.locator(".card", has_text=MARKUP).click()
    expect(page.locator("#details")).to_contain_text(MARKUP)
    expect(page.locator("#model")).to_have_value(MARKUP)
    assert page.locator("#injected, main img, #filters img").count() == 0


def test_with_a_namespaces_rights_it_says_what_is_missing_and_outlives_its_server(page, space, tmp_path):
    for command in (
        "role reader --verb=list,watch --resource=pods",
        f"rolebinding reader --role=reader --serviceaccount={space.name}:default",
    ):
        space.cluster.kubectl("-n", space.name, "create", *command.split())
    space.create(pod("mine", container(memory="2Gi")))
    token = space.api.create(f"{space.root}/serviceaccounts/default/token", {"spec": {}})["status"]["token"]
    config = yaml.safe_load(space.cluster.kubeconfig.read_text())
    config["users"][0]["user"]["token"] = token
    (tmp_path / "kubeconfig").write_text(json.dumps(config))

    with browsing.serving(tmp_path / "kubeconfig", "-n", space.name) as address:
        page.goto(address)
        expect(page.locator("#missing")).to_contain_text("the right to list and watch nodes")
        expect_rows(page, "pods", re.compile(r"mine.*2Gi\s+unknown\s+unknown", re.DOTALL))
    expect(page.locator("#lost")).to_be_visible()
    with browsing.serving(space.cluster.kubeconfig, f"--port={urllib.parse.urlsplit(address).port}"):
        expect(page.locator(".card", has_text="mine")).to_be_visible()
        expect(page.locator("#lost")).to_be_hidden()
        expect(page.locator("#missing")).to_be_empty()


class MadeUp:
    def __init__(self, nodes):
        self.ready, self.version, self.nodes = threading.Event(), 0, nodes
        self.pods = []
        self.ready.set()
        self._change = threading.Condition()

    def changed(self):
        with self._change:
            self.version += 1
            self._change.notify_all()

    def wait(self, version, seconds):
        with self._change:
            self._change.wait_for(lambda: self.version != version, seconds)
            return self.version

    def overview(self):
        policy = model.Policy(kind="CardPolicy", name="spare", fields=["reserve: 1Gi"])
        return model.Overview(nodes=self.nodes, pods=self.pods, policies=[policy])


@contextlib.contextmanager
def showing(page, nodes):
    view = MadeUp(nodes)
    with browsers.serving(server.Server(0, feed.Feed(view, pause_seconds=0))) as address:
        page.goto(address)
        expect(page.locator("#status")).to_have_text("Live")
        yield view


def card(index, **fields):
    usual = {"memory_mib": 8192, "limit_mib": 8192, "limit_core": 100, "granted_mib": 0, "granted_core": 0}
    return model.Card(index=index, uuid=f"GPU-{index}", model="T4", **{**usual, **fields})


def tenant(**fields):
    return model.Tenant(namespace="n", pod="p", container="c", node="a", uuid="", **fields)


def test_every_state_is_said_in_words(page):
    states = {
        "use unknown": {},
        "unhealthy": {"healthy": False},
        "withdrawn": {"withdrawn": True},
        "cordoned": {"withdrawn": True, "cordoned": True},
        "1 over": {"tenants": [tenant(granted_mib=1024, used_mib=2048, over=True)]},
        "1 stray": {"strays": [tenant(used_mib=100)]},
        "overcommit": {"limit_mib": 9000},
        "partial": {"granted_known": False},
    }
    cards = [card(index, **fields) for index, fields in enumerate(states.values())]
    left_out = (records.LeftOut("GPU-x", "A100", "MIG is on"),)
    with showing(
        page, [model.Node(name="a", cards=cards, left_out=left_out), model.Node(name="b", fault="ill")]
    ):
        expect(page.locator(".card")).to_contain_text([*states, "MIG is on"])
        expect(page.locator(".fault")).to_have_text("takes no GPU pod ill")
        expect(page.locator("#policies")).to_contain_text("reserve: 1Gi")
        page.check("#problems")
        expect(page.locator(".card")).to_have_count(6)

        light = page.evaluate("getComputedStyle(document.body).backgroundColor")
        page.emulate_media(color_scheme="dark")
        expect(page.locator("body")).not_to_have_css("background-color", light)
        page.get_by_role("button", name="Light theme").click()
        expect(page.locator("body")).to_have_css("background-color", light)


def test_a_large_map_is_drawn_in_part_and_works_by_keyboard(page):
    nodes = [
        model.Node(name=f"n{number}", cards=[card(index) for index in range(8)]) for number in range(300)
    ]
    with showing(page, nodes) as view:
        for _ in ("search", "namespace", "model", "problems", "theme", "map"):
            page.keyboard.press("Tab")
        for key, place in (
            ("ArrowRight", "n0 · card 1"),
            ("ArrowDown", "n0 · card 5"),
            ("ArrowDown", "n1 · card 1"),
            ("End", "n299 · card 7"),
            ("PageUp", "n296 · card 7"),
        ):
            page.keyboard.press(key)
            expect(page.locator("#details h2")).to_have_text(place)
        expect(focused(page)).to_be_in_viewport()
        assert page.locator(".card").count() < 200

        top = focused(page).bounding_box()["y"]
        view.nodes = nodes[50:]
        nodes[296].cards[7].healthy = False
        view.changed()
        expect(focused(page)).to_have_attribute("aria-label", re.compile("n296 card 7.*unhealthy"))
        assert focused(page).bounding_box()["y"] == pytest.approx(top, abs=2)

        page.keyboard.press("Enter")
        expect(page.locator("#details")).to_be_focused()
        page.keyboard.press("Escape")
        expect(page.locator("#details")).to_be_hidden()
        expect(focused(page)).to_contain_text("unhealthy")
        page.keyboard.press("Tab")
        expect(page.locator("#policies")).to_be_focused()
        page.keyboard.press("/")
        expect(page.locator("#q")).to_be_focused()


def test_waiting_pods_are_one_tab_stop_whose_focus_outlives_an_update(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    with showing(page, []) as view:
        view.pods = [model.Pod(namespace="n", name=name, uid=name, phase="", created="") for name in "abc"]
        view.changed()
        expect(page.locator("#waiting li")).to_have_count(3)
        page.focus("#theme")
        page.keyboard.press("Tab")
        for _ in ("a's command", "b's change", "b's command"):
            page.keyboard.press("ArrowDown")
        view.pods[1].reason = f"0/3 nodes are available: 1 {MARKUP} (of a, 2 more), 2 too small."
        view.changed()
        expect(page.locator(".cause")).to_contain_text([f"{MARKUP} (of a, 2 more)", "too small"])
        page.keyboard.press("Enter")
        page.keyboard.press("Tab")
        expect(page.locator("#policies")).to_be_focused()
        assert page.evaluate("navigator.clipboard.readText()") == "kubectl gpuslice why -n n b"
