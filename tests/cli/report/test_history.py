"""The command against a real Prometheus, with the truth worked out from the script."""

import collections
import json
import re
import time

import pytest
from click import testing

from cli import main
from cli.report import prometheus
from tests.cli.report import scripted
from tests.cli.report.scripted import A100, HOUR, MIG, MINUTE, Share, Target
from tests.docs import pages

END = 8 * HOUR
RESTART, BACK = 2 * HOUR + 11, 2 * HOUR + 9 * MINUTE  # of the agent of node a
REPLACED, MOVED = 5 * HOUR + 3, 4 * HOUR
WEB = {"labels": "app=web,example.com/team=007", "core": 0.3}
SHARES = [
    Share("shop", "web-1", "Deployment/web", 0, 3 * HOUR, 16, 5, used_core=0.1, **WEB),
    Share("shop", "web-2", "Deployment/web", 3 * HOUR - 40, END, 16, 6, used_core=0.2, **WEB),
    # It is resized just before the restart.
    Share("lab", "book", "Pod/book", 617, RESTART - 300, 10, 8, labels="example-com/team=other"),
    Share("lab", "book", "Pod/book", RESTART - 300, END, 40, 8, labels="example.com/team=ml"),
    # One begins as the agent comes back, and one ends while the old agent's series linger.
    Share("batch", "late", "Job/late", BACK, 4 * HOUR + 31, 40, 39, used_core=0.9),
    Share("batch", "early", "Job/early", 3 * HOUR + 9, REPLACED + 50, 40, 20),
    # A pod's name comes again after a pause, and then its node goes for good.
    Share("db", "db-0", "StatefulSet/db", 13, 3 * HOUR, 20, 10, node="b", uid="1"),
    Share("db", "db-0", "StatefulSet/db", 3 * HOUR + 20 * MINUTE, 6 * HOUR, 20, 10, node="b", uid="2"),
    Share("lab", "small", "Pod/small", 0, END, 10, 3, 1, None, node="c", model=MIG),
    Share("dark", "dark", "Pod/dark", 0, 2 * HOUR, 20, 1, 0.1, node="c"),
    Share("dark", "dark", "Pod/dark", 2 * HOUR, END, 20, None, 0.1, None, node="c"),
]
AGENTS = [
    Target("a", 0, RESTART),
    Target("a", BACK, REPLACED, lingers=True),
    Target("a", REPLACED - 90, END),
    Target("b", 0, 6 * HOUR, lingers=True),
    Target("c", 0, END),
]
EXTENDERS = [Target("", 0, HOUR), Target("", HOUR + 5 * MINUTE, END)]
QUEUES = [
    ("shop", "serving", 0, END),
    ("lab", "research", 0, END),
    ("db", "", 0, END),
    ("dark", "", 0, END),
    ("batch", "research", 0, MOVED),
    ("batch", "serving", MOVED, END),
]
HISTORY = scripted.History(SHARES, AGENTS + EXTENDERS, QUEUES, END)


def load(server, history, scrape=30, evaluation=30):
    began = int(time.time()) - history.seconds
    scripted.scrape(server, history, began, scrape)
    scripted.evaluate(server, history, began, evaluation)
    server.ended = began + history.seconds


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted.running(tmp_path_factory.mktemp("prometheus")) as running:
        load(running, HISTORY)
        yield running


@pytest.fixture
def empty(tmp_path):
    with scripted.running(tmp_path) as running:
        yield running


def run(server, *arguments):
    """At the instant at which the history ends, however long the test has taken."""
    query, ended = prometheus.Client.query, getattr(server, "ended", None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prometheus.Client, "query", lambda self, text, at=None: query(self, text, at or ended))
        return testing.CliRunner().invoke(main.main, ["report", "--prometheus", server.url, *arguments])


def report(server, *arguments):
    result = run(server, "-o", "json", *arguments)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def truth(by, start=0):
    """Granted, used and unmeasured card-hours."""
    found = [collections.Counter() for _ in range(3)]
    for share in SHARES:
        team = dict(re.findall("([^,]+)=([^,]+)", share.labels)).get("example.com/team", "")
        for namespace, queue, since, until in QUEUES:
            hours = (min(share.end, until) - max(share.start, since, start)) / HOUR
            if namespace == share.namespace and hours > 0:
                key = ({"namespace": namespace, "queue": queue}.get(by, team), share.model)
                granted = hours * share.cards(share.memory, share.core)
                found[0][key] += granted
                if share.measured:
                    found[1][key] += hours * share.cards(share.used, share.used_core)
                else:
                    found[2][key] += granted
    return found


def check(found, wanted):
    for state, hours in zip(("granted", "used", "unmeasured"), wanted, strict=True):
        column = {(row["group"], row["model"]): row[f"{state}CardHours"] for row in found["cardHours"]}
        assert {key: value for key, value in column.items() if value} == pytest.approx(hours, rel=0.01), state


@pytest.mark.parametrize("by", ["namespace", "queue", "label:example.com/team"])
def test_card_hours_are_within_a_percent_across_restarts(server, by):
    found = report(server, "--since", "8h", "--by", by)
    check(found, truth(by))
    assert found["warnings"] == []


def test_only_the_time_that_was_asked_for_counts(server):
    check(report(server, "--since", "4h30m"), truth("namespace", start=3.5 * HOUR))


@pytest.mark.parametrize(("scrape", "evaluation"), [(15, 60), (60, 20)])
def test_other_intervals_give_the_same(empty, scrape, evaluation):
    load(empty, HISTORY, scrape, evaluation)
    check(report(empty), truth("namespace"))


def test_a_workload_has_its_last_request_its_peak_and_a_size_only_if_it_was_measured(server):
    found = report(server)
    rows = {row["workload"]: list(row.values())[3:] for row in found["workloads"]}
    assert rows["Deployment/web"] == [16384, 6144, 6912, 30, 20, 25]
    assert rows["Pod/book"] == [40960, 8192, 9216, 0, 0, 0]
    assert rows["Job/late"] == [40960, 39936, 40960, 0, 90, 0]
    assert rows["Pod/small"] == [10240, 3072, 3584, 100, None, None]
    assert rows["Pod/dark"] == [20480, 1024, None, 10, 0, None]
    assert [row["usedCardHours"] for row in found["cardHours"] if row["model"] == MIG] == [None]


def test_a_short_history_and_an_unknown_label_are_pointed_out(server):
    result = run(server, "--by", "label:team", "-o", "csv")
    assert "The history covers only the last 8h of --since 7d" in result.stderr
    assert "No GPU pod had the label 'team'" in result.stderr
    assert "Warning" not in result.stdout


def test_the_guide_shows_what_is_printed(server):
    def timeless(text):
        return re.sub(r"from .* UTC", "", text).strip()

    ((command, shown),) = pages.commands(pages.ROOT / "docs/admins/report.md")
    assert timeless(run(server, *command.split()[3:-2]).stdout) == timeless(shown)


def test_long_gaps_are_not_made_up_and_a_short_spike_is_seen(empty):
    steady = Share("lab", "book", "Pod/book", 0, 5 * HOUR, 80, 40)
    spike = [
        steady._replace(end=620),
        steady._replace(start=620, end=640, used=70),
        steady._replace(start=640),
    ]
    agents = [Target("a", 0, HOUR), Target("a", 1.5 * HOUR, 2 * HOUR), Target("a", 4 * HOUR, 5 * HOUR)]
    load(empty, scripted.History(spike, agents, [], 6 * HOUR), 15, 60)
    found = report(empty, "--since", "6h", "--by", "queue")
    (row,) = found["cardHours"]
    assert (row["group"], row["model"]) == (None, A100)  # no extender has answered
    assert (row["grantedCardHours"], row["unmeasuredCardHours"]) == pytest.approx((3, 1 / 3), abs=0.04)
    assert found["workloads"][0]["memoryPeakMiB"] == 70 * 1024
    silent, gaps = found["warnings"]
    assert silent.startswith("Nothing was recorded in the last 1h")
    assert gaps.endswith("have some: a.")


def test_the_fullest_of_a_containers_cards_decides_its_size(empty):
    first = Share("lab", "train-0", "Job/train", 0, HOUR, 20, 10, 0.8, 0.5)
    shares = [first, first._replace(card=1, used=2, used_core=0.1)]
    load(empty, scripted.History(shares, [Target("a", 0, HOUR)], [], HOUR))
    (row,) = report(empty)["workloads"]
    assert list(row.values())[3:] == [40960, 20480, 22528, 160, 100, 110]


def test_an_older_agent_and_a_scrape_that_renames_labels_are_pointed_out(empty):
    class Older(Share):
        def series(self):
            return (series for series in super().series() if not series[0].startswith("pod_"))

    class Renamed(Share):
        def series(self):
            for name, labels, value in super().series():
                yield name, labels | {"exported_namespace": "shop", "namespace": "gpuslice-system"}, value

    shares = [Older(*SHARES[0]), Renamed(*SHARES[0])._replace(node="b")]
    load(empty, scripted.History(shares, [Target("a", 0, HOUR), Target("b", 0, HOUR)], [], HOUR))
    older, renamed = report(empty, "--since", "1h")["warnings"]
    assert older.endswith("upgrade their agents: a.")
    assert "honor_labels: true" in renamed


def test_what_prometheus_lacks_is_named_until_it_has_all(empty):
    history = scripted.History(SHARES[:1], [Target("a", 0, HOUR), Target("", 0, HOUR)], [], HOUR)
    empty.ended = int(time.time())
    assert f"Prometheus at {empty.url} has no metrics of gpuslice's agents" in run(empty).stderr
    scripted.scrape(empty, history, empty.ended - HOUR, 30)
    assert "lacks the recording rules; set the Helm value monitoring.alerts.enabled" in run(empty).stderr
    scripted.evaluate(empty, history, empty.ended - HOUR, 30)
    assert [row["group"] for row in report(empty, "--by", "queue")["cardHours"]] == [""]
