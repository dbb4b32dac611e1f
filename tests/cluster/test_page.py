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
from gpuslice.api import names, records
from tests.cluster.workspace import TIMEOUT_SECONDS, container, pod

pytestmark = pytest.mark.long

MARKUP = "<img src=x onerror=alert(1)><b id=injected>"

expect.set_options(timeout=TIMEOUT_SECONDS * 1000)


@pytest.fixture(scope="module")
def browser():
    if problem := browsing.lacking():
        pytest.skip(problem)
    with browsing.browser() as chromium:
        yield chromium


@pytest.fixture(scope="module")
def url(browser, cluster):
    with browsing.serving(cluster.kubeconfig) as address:
        yield address


@pytest.fixture
def page(browser):
    """Fails the test on any error in the console, any dialog, and any request to a second origin."""
    errors, origins = [], set()
    made = browser.new_page(viewport={"width": 1440, "height": 900}, color_scheme="light")
    made.set_default_timeout(TIMEOUT_SECONDS * 1000)
    made.on(
        "console",
        lambda message: message.type == "error" and errors.append((message.text, message.location["url"])),
    )
    made.on("pageerror", lambda error: errors.append((str(error), "")))
    made.on("dialog", lambda dialog: (errors.append((dialog.message, "")), dialog.dismiss()))
    made.on("request", lambda request: origins.add(urllib.parse.urlsplit(request.url).netloc))
    yield made
    own = urllib.parse.urlsplit(made.url).netloc
    made.close()
    # The browser itself reports a feed whose server has stopped.
    assert not [text for text, source in errors if not ("net::" in text and source.endswith("/events"))]
    assert origins == {own}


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
        expect(page.locator("#unmapped")).to_contain_text(re.compile("mine.*2Gi granted"))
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
    with server.Server(0, feed.Feed(view, pause_seconds=0)) as made:
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        try:
            page.goto(made.url)
            expect(page.locator("#status")).to_have_text("Live")
            yield view
        finally:
            made.shutdown()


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
        expect(page.locator(".card")).to_have_count(5)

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
        page.keyboard.press("ArrowDown")
        view.pods[1].reason = f"0/3 nodes are available: 1 {MARKUP} (of a, 2 more), 2 too small."
        view.changed()
        expect(page.locator(".cause")).to_contain_text([f"{MARKUP} (of a, 2 more)", "too small"])
        page.keyboard.press("Enter")
        page.keyboard.press("Tab")
        expect(page.locator("#policies")).to_be_focused()
        assert page.evaluate("navigator.clipboard.readText()") == "kubectl gpuslice why -n n b"
