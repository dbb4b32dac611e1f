import csv
import datetime

import pytest

from cli.report import model, printer

NOON = datetime.datetime(2026, 1, 2, 12, tzinfo=datetime.UTC)


def report(group, used=1.5):
    workload = model.Workload(group or "a", "Pod/p", "main", 1024, None, None, 0, None, None)
    return model.Report(NOON, NOON, "queue", [model.CardHours(group, "T4", 2, used, 0.5)], [workload], [])


def rows(made):
    return list(csv.DictReader(printer.as_csv(made).splitlines()))


@pytest.mark.parametrize(
    "name", ["=1+1", "+1", "-1", "@a", " =1", "007", "1e5", "1-2", "true", "mar-1", "'a"]
)
def test_what_a_spreadsheet_would_convert_is_marked_as_text(name):
    hours, workload = rows(report(name))
    assert hours["group"] == workload["namespace"] == f"'{name}"


@pytest.mark.parametrize("name", ["team-1", "marketing-1", 'a,"b";=1', ""])
def test_other_text_stays_as_it_is(name):
    assert rows(report(name))[0]["group"] == name


def test_what_is_unknown_is_not_zero_in_the_csv():
    hours, workload = rows(report(None, used=None))
    assert (hours["group"], hours["grantedCardHours"], hours["usedCardHours"]) == ("?", "2", "")
    assert (workload["memoryRequestMiB"], workload["memoryPeakMiB"]) == ("1024", "")


@pytest.mark.parametrize("output", printer.FORMATS)
def test_no_control_character_reaches_the_terminal(output):
    printed = printer.FORMATS[output](report("a\x1b[2J\r\x9bz"))
    assert "[2J" in printed
    assert printed.replace("\n", "").isprintable()


@pytest.mark.parametrize(("asked", "peak", "size"), [(4096, 0, 256), (1000, 990, 1000), (1000, 2560, 2816)])
def test_a_size_has_headroom_and_grows_only_after_an_overrun(asked, peak, size):
    assert model.suggested_memory(asked, peak) == size
