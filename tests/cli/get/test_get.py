"""`nodes`, `pods` and `top`, and the live overview, on a fake API server."""

import datetime
import json

import pytest
import yaml
from click import testing

from cli import kubectl_completion, main
from cli.cluster import live
from cli.get import filters, writer
from cli.printers import cells, text
from gpuslice.api import names, records, usage_reports
from gpuslice.k8s import kube
from tests import fake_api
from tests.cluster.workspace import until

NODES, PODS, OWN_PODS = "/api/v1/nodes", "/api/v1/pods", "/api/v1/namespaces/team/pods"
LEASES, POLICIES = usage_reports.leases(names.NAMESPACE), f"/api/v1/namespaces/{names.NAMESPACE}/configmaps"
REFUSAL = "0/1 nodes are available: 1 no card is large enough."


def node(name, model="A10", inventory=None):
    cards = tuple(records.Card(f"{name}-{n}", model, 8192, True, level="watched") for n in range(2))
    annotations = {names.INVENTORY: inventory or records.encode(records.Inventory(cards))}
    addresses = [{"type": "Hostname", "address": name}, {"type": "InternalIP", "address": "192.0.2.1"}]
    return {
        "metadata": {"name": name, "uid": name, "annotations": annotations},
        "status": {"allocatable": {names.SLOT: "64"}, "addresses": addresses},
    }


def pod(name, mib, *, namespace="team", placement=None, waiting=""):
    annotations = {names.INTENT: records.encode(records.Intent({"main": (records.Ask(mib),)}))}
    spec = {"containers": [{"name": "main", "resources": {"limits": {names.SLOT: "1"}}}]}
    status = {"conditions": [{"type": "PodScheduled", "status": "False", "message": waiting}]}
    if not waiting:
        granted = records.Placement({"main": (records.Share("n1-0", mib, 10),)})
        annotations[names.PLACEMENT] = placement or records.encode(granted)
        spec["nodeName"], status = "n1", {"phase": "Running"}
    metadata = {"name": name, "namespace": namespace, "uid": name, "annotations": annotations}
    return {
        "metadata": metadata | {"creationTimestamp": "2020-01-01T00:00:00Z"},
        "spec": spec,
        "status": status,
    }


def lease(age_seconds=0):
    uses = (
        usage_reports.Use("n1-0", "team/small", "small", "main", 1024, 10, 3072, 5),
        usage_reports.Use("n1-0", "other/large", "large", "main", 4096, 10, 1024, 5),
    )
    usage = usage_reports.Usage(("n1-0",), uses, (usage_reports.Use("n1-0", used_mib=2048),))
    renewed = datetime.datetime.now(datetime.UTC) - datetime.timedelta(seconds=age_seconds)
    metadata = {"name": "n1", "uid": "lease", "annotations": {names.USAGE: usage_reports.encode(usage)}}
    return {
        "metadata": metadata | {"labels": {names.USAGE: "true"}},
        "spec": {"renewTime": renewed.isoformat()},
    }


def serve(monkeypatch, *pods):
    """The server that commands then find, with one node and its usage."""
    api = fake_api.Server()
    api.put(NODES, node("n1"))
    api.put(PODS, *pods)
    api.put(LEASES, lease())
    monkeypatch.setattr(kube, "connect", lambda *_: api.client)
    monkeypatch.setattr(kube, "default_namespace", lambda *_: "team")
    return api


@pytest.fixture
def api(monkeypatch):
    noisy = f"{REFUSAL} no new claims to deallocate, preemption: 0/1 nodes are available: 1 No victims."
    pods = [pod("small", 1024), pod("large", 4096, namespace="other"), pod("huge", 20480, waiting=noisy)]
    return serve(monkeypatch, *pods)


def run(*arguments, charset="utf-8"):
    return testing.CliRunner(charset=charset).invoke(main.main, arguments, catch_exceptions=False)


def rows(*arguments, **options):
    return [" ".join(line.split()) for line in run(*arguments, **options).stdout.splitlines()]


def test_wide_and_json_name_the_mode_also_where_every_card_is_left_out(api):
    left_out = records.Inventory((), left_out=(records.LeftOut("n2-0", "A10", "why"),), handover="gke")
    served = records.Inventory((records.Card("n3-0", "A10", 8192, True),), handover="cdi")
    for name, inventory in (("n2", left_out), ("n3", served)):
        api.put(NODES, node(name, inventory=records.encode(inventory)))
    header, *lines = run("nodes", "-o", "wide", "n1", "n2", "n3").stdout.split("\n\n")[0].splitlines()
    modes = {(line.split()[0], line[header.index("HANDOVER") :].split()[0]) for line in lines}
    assert modes == {("n1", "-"), ("n2", "gke"), ("n3", "cdi")}
    assert [item["handover"] for item in json.loads(run("nodes", "-o", "json").stdout)["items"]] == [
        "",
        "gke",
        "cdi",
    ]


def test_nodes_shows_each_card_its_holders_and_the_totals(api):
    assert rows("nodes")[1:] == [
        "n1 0 A10 █████░░░ 5Gi/8Gi ██████░░ 6Gi 20/100% Ready,watched "
        "other/large (4Gi), team/small (1Gi, over), no pod (stray)",
        "n1 1 A10 ░░░░░░░░ 0/8Gi ???????? ? 0/100% Ready,watched -",
        "n1 all - ██░░░░░░ 5Gi/16Gi ???????? ? 20/200% - -",
        "",
        "1 node, 2 cards. Memory granted: 5Gi of 16Gi (31%), used: 6Gi on the 1 card measured. "
        "Compute granted: 10%.",
        "Waiting: 1 pod; `gpuslice pods -A` says why.",
    ]
    assert "192.0.2.1 n1-0 3Gi 10%" in rows("nodes", "-o", "wide")[1]
    assert len(rows("nodes", "--no-headers")) == 2
    assert "#####... 5Gi/8Gi" in rows("nodes", charset="ascii")[1]


def test_a_card_policy_changes_the_limit(api):
    document = "apiVersion: gpuslice.io/v1\nkind: CardPolicy\nname: kept\nreserve: 1Gi\n"
    api.put(
        POLICIES, {"metadata": {"name": "p", "labels": {names.POLICY: "true"}}, "data": {"p.yaml": document}}
    )
    overview = live.read(api.client, names.NAMESPACE, "team")
    assert overview.nodes[0].cards[0].limit_mib == 7168
    assert [(policy.name, policy.fields) for policy in overview.policies] == [("kept", ["reserve: 1Gi"])]


@pytest.mark.parametrize(
    ("patch", "said"),
    [
        ({"spec": {"unschedulable": True}}, "the node is cordoned"),
        ({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}, "the node is NotReady"),
    ],
)
def test_the_cards_of_a_node_that_takes_no_pod_are_neither_ready_nor_free(api, patch, said):
    api.patch(f"{NODES}/n1", patch)
    found = rows("nodes", "-o", "wide")
    assert found[2].endswith(f"Unavailable,watched 192.0.2.1 n1-1 0 ? - {said}")
    assert "Taking no new pods: 2 cards with 16Gi." in found


def test_a_card_that_two_namespaces_had_before_it_was_kept_to_one_is_not_free(api):
    document = "apiVersion: gpuslice.io/v1\nkind: CardPolicy\nname: apart\noneNamespace: true\n"
    api.put(
        POLICIES, {"metadata": {"name": "p", "labels": {names.POLICY: "true"}}, "data": {"p.yaml": document}}
    )

    def room():
        card = json.loads(run("nodes", "-o", "json").stdout)["items"][0]["cards"][0]
        return card["freeMiB"], card["keptFor"]

    assert room() == (0, "")
    api.remove("/api/v1/namespaces/other/pods/large")
    assert room() == (7168, "team")


def test_pods_are_of_one_namespace_unless_all_are_asked_for(api):
    _, waiting, running = rows("pods")
    assert waiting.startswith("huge Waiting")
    assert waiting.endswith(f"asks 20Gi; {REFUSAL}")
    assert running.startswith("small Running main n1 0 1Gi 10% 3Gi")
    assert rows("pods", "-A", "--no-headers")[0].startswith("other large Running")


@pytest.mark.parametrize(
    ("card", "expected"),
    [("0", ["small"]), ("n1-0", ["small"]), ("MIG-1", ["part"]), ("GPU-1", ["part"]), ("GPU-2", [])],
)
def test_pods_on_a_card_are_chosen_by_its_index_or_by_any_uuid_that_names_it(api, card, expected):
    cards = (
        records.Card("n1-0", "A10", 8192, True),
        records.Card("MIG-1", "A30", 8192, True, mig=records.Mig("GPU-1", 1)),
    )
    api.put(NODES, node("n1", inventory=records.encode(records.Inventory(cards))))
    granted = records.Placement({"main": (records.Share("MIG-1", 1024, 0),)})
    api.put(PODS, pod("part", 1024, placement=records.encode(granted)))
    assert [row.split()[0] for row in rows("pods", "--card", card, "--no-headers")] == expected


def test_top_puts_the_heaviest_first_and_marks_offenders_and_strays(api):
    found = [row.split() for row in rows("top", "-A", "--no-headers")]
    assert [(item[1], item[-1]) for item in found] == [("small", "OVER"), ("<none>", "STRAY"), ("large", "-")]
    assert rows("top", "nodes")[1].endswith("1 OVER, 1 STRAY")
    assert run("top", "small").exit_code == 2


def test_json_and_yaml_hold_the_same(api):
    found = json.loads(run("nodes", "-o", "json").stdout)
    assert found == yaml.safe_load(run("nodes", "-o", "yaml").stdout)
    assert [card["usedMiB"] for card in found["items"][0]["cards"]] == [6144, None]


def test_nothing_found_is_said_on_standard_error_and_only_a_name_fails(api):
    empty, partly = run("pods", "-n", "idle"), run("pods", "small", "absent")
    assert (empty.exit_code, empty.stdout, empty.stderr) == (0, "", "No resources found in idle namespace.\n")
    assert partly.exit_code == 1
    assert "small" in partly.stdout
    assert '(NotFound): no GPU pod "absent"' in partly.stderr


def test_a_stale_report_is_unknown(api):
    api.put(LEASES, lease(usage_reports.STALE_SECONDS + 1))
    assert live.read(api.client, names.NAMESPACE, "team").nodes[0].cards[0].used_mib is None


def test_without_all_pods_no_card_looks_free(api):
    api.fail(403, path=PODS)
    first, second = rows("nodes", "--no-headers")
    assert "█??????? >=1Gi/8Gi" in first
    assert "???????? ?/8Gi" in second
    assert "list and watch pods in all namespaces" in run("nodes").stderr


def test_with_one_namespace_its_own_shares_are_shown(api):
    for path in (NODES, PODS, LEASES, POLICIES):
        api.fail(403, path=path)
    result = run("nodes")
    assert (result.exit_code, result.stderr.count("Warning")) == (0, 4)
    assert "team/small (1Gi), ?" in result.stdout
    assert rows("pods", "small")[1].startswith("small Running main n1 ? 1Gi 10% ?")
    api.fail(403, path=OWN_PODS)
    result = run("pods", "small")
    assert result.exit_code == 1
    assert "NotFound" not in result.stderr


def test_an_api_server_that_is_away_fails_a_command(api):
    api.fail(fake_api.CUT, path=NODES)
    result = run("nodes")
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1
    assert line.startswith(f"Error: no answer from the API server at {api.url}: ")


def test_unreadable_records_are_shown_as_such(api):
    api.put(NODES, node("n2", inventory="{"))
    api.put(PODS, pod("odd", 1, placement="[]"))
    _, second, third = rows("nodes", "--no-headers")
    assert "?/8Gi" in second
    assert "unreadable placement" in second
    assert third.endswith("the node's inventory record is unreadable")
    assert "the placement record is unreadable" in rows("pods", "odd")[1]
    assert rows("top", "nodes", "n2")[1].startswith("n2 ? ? ? ?")


def test_text_stays_text(api):
    api.put(NODES, node("n1", model="[red]A\x1b[2J\n10\u202e"))
    assert "[red]A\\x1b[2J 10\\u202e" in rows("nodes")[1]
    assert not any("\x1b" in run("nodes", "-o", output).stdout for output in ("json", "yaml", "wide"))
    assert text.plain("größe  two") == "größe  two"


def test_only_nothing_looks_empty_and_only_everything_full():
    bars = [cells.Look().bar(amount, 1000) for amount in (0, 1, 999, 1000, 2000)]
    assert bars == ["........", "#.......", "#######.", "########", "########"]


def test_a_watch_in_a_pipe_appends_only_what_changed(api, capsys):
    printer = writer.Printer(None, headers=True, namespaces=True, watch=True, empty="")

    def appended():
        printer.show(filters.pods(live.read(api.client, names.NAMESPACE, "team"), filters.Wanted()), [])
        return [(line.split()[1], line.split()[-1]) for line in capsys.readouterr().out.splitlines()]

    assert len(appended()) == 4
    assert appended() == []
    api.remove("/api/v1/namespaces/other/pods/large")
    api.put(PODS, pod("huge", 512))
    assert appended() == [("large", "(gone)"), ("huge", "-")]


def test_live_follows_changes_and_says_when_the_api_server_is_away(api):
    view = live.Live(api.client, names.NAMESPACE, "team").start()
    try:
        assert view.ready.wait(60)
        api.put(PODS, pod("new", 512))
        until(lambda: view.overview().nodes[0].cards[0].granted_mib == 5632, "the new pod")
        version = view.version
        api.fail(fake_api.CUT, path=PODS)
        api.tell_watches(fake_api.CUT, PODS)
        assert view.wait(version, 60) > version
        assert "does not answer" in until(lambda: view.overview().missing, "the outage")[0]
        assert len(view.overview().pods) == 4
        api.remove(f"{OWN_PODS}/new")
        api.recover()
        until(lambda: not view.overview().missing and len(view.overview().pods) == 3, "a new list")
    finally:
        view.stop()


@pytest.mark.parametrize(
    ("words", "choices"),
    [
        (["no"], ["nodes"]),
        (["nodes", ""], ["n1"]),
        (["pods", "--no"], ["--node", "--no-headers"]),
        (["pods", "-o", ""], ["wide", "json", "yaml"]),
        (["pods", ""], ["huge", "small"]),
        (["pods", "-n", "other", ""], ["large"]),
        (["top", "n"], ["nodes"]),
        (["top", "nodes", ""], ["n1"]),
        (["top", "pod", "s"], ["small"]),
    ],
)
def test_kubectl_completion(api, words, choices):
    assert [choice.split("\t")[0] for choice in kubectl_completion.answer(words)] == [*choices, ":4"]


def test_completion_is_silent_without_a_cluster_and_leaves_files_to_the_shell(api):
    api.fail(fake_api.CUT, path=NODES)
    assert kubectl_completion.answer(["nodes", ""]) == [":4"]
    assert kubectl_completion.answer(["nodes", "--kubeconfig", ""]) == [":0"]


def test_kubectls_other_spellings_are_read(api):
    assert rows("pods", "-n=other", "-o=wide", "pod/large") == rows(
        "pods", "-n", "other", "-o", "wide", "large"
    )
    assert rows("pods", "-n=other")[1].startswith("large")
