"""A report as tables, CSV or JSON."""

import calendar
import csv
import io
import json
import re
from collections.abc import Callable, Sequence

import msgspec

from cli.printers import cells, table, text
from cli.report import model
from gpuslice.text import units

_NO_GROUP = "(none)"
_NEGLIGIBLE = 0.01  # of the granted card-hours; the first second of a container is never measured
_MONTHS = "|".join((*calendar.month_name[1:], *calendar.month_abbr[1:], "sept"))
# A spreadsheet takes these for a formula, a number, a truth value or a date, even between quotes.
_NOT_TEXT = re.compile(rf"[^a-z].*|true|false|({_MONTHS})[-./ ]*\d[-./ \d]*", re.IGNORECASE)


def as_table(report: model.Report) -> str:
    period = f"from {report.start:%Y-%m-%d %H:%M} to {report.end:%Y-%m-%d %H:%M} UTC"
    if not (report.card_hours or report.workloads):
        return f"No pod held a card {period}.\n"
    title = report.by.removeprefix("label:").upper()
    hours = _lines((title, "MODEL", "GRANTED", "USED", "UNMEASURED"), [*map(_hours, report.card_hours)])
    header = (
        "NAMESPACE",
        "WORKLOAD",
        "CONTAINER",
        "MEMORY",
        "PEAK",
        "SUGGESTED",
        "COMPUTE",
        "PEAK",
        "SUGGESTED",
    )
    sizes = _lines(header, [*map(_sizes, report.workloads)])
    return "\n".join([f"Card-hours {period}", *hours, "", "Requests and peaks", *sizes, ""])


def as_json(report: model.Report) -> str:
    return json.dumps(msgspec.to_builtins(report), indent=2) + "\n"  # escapes all but printable ASCII


def as_csv(report: model.Report) -> str:
    """One table. The two kinds of row share no column of figures, so that each column can be summed."""
    kinds = (model.CardHours, model.Workload)
    columns = [field.encode_name for kind in kinds for field in msgspec.structs.fields(kind)]
    period = {"start": f"{report.start:%Y-%m-%dT%H:%M:%SZ}", "end": f"{report.end:%Y-%m-%dT%H:%M:%SZ}"}
    written = io.StringIO()
    writer = csv.DictWriter(
        written, ["kind", *columns, *period], quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"
    )
    writer.writeheader()
    for row in (*report.card_hours, *report.workloads):
        values = {name: _as_text(value) for name, value in msgspec.to_builtins(row).items()}
        if values.get("group", "") is None:
            values["group"] = cells.UNKNOWN
        writer.writerow({"kind": type(row).__name__, **values, **period})
    return written.getvalue()


FORMATS: dict[str, Callable[[model.Report], str]] = {"table": as_table, "csv": as_csv, "json": as_json}


def _as_text(value: object) -> object:
    if not isinstance(value, str):
        return value
    plain = text.plain(value)
    return f"'{plain}" if _NOT_TEXT.fullmatch(plain) else plain


def _lines(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return table.Layout().lines([table.Row((), row) for row in (header, *rows)])


def _hours(row: model.CardHours) -> Sequence[str]:
    complete = row.unmeasured_card_hours <= _NEGLIGIBLE * row.granted_card_hours
    used = row.used_card_hours
    return (
        cells.UNKNOWN if row.group is None else row.group or _NO_GROUP,
        row.model,
        f"{row.granted_card_hours:.2f}",
        cells.UNKNOWN if used is None else cells.at_least(f"{used:.2f}", complete),
        f"{row.unmeasured_card_hours:.2f}",
    )


def _sizes(row: model.Workload) -> Sequence[str]:
    def peak(shown: str, suggested: int | None) -> str:
        return cells.at_least(shown, suggested is not None or shown == cells.UNKNOWN)

    asks = row.compute_request_percent > 0
    return (
        row.namespace,
        row.workload,
        row.container,
        cells.size(row.memory_request_mib),
        peak(cells.size(row.memory_peak_mib), row.memory_suggested_mib),
        # Exact, since it is meant to be copied into a manifest.
        cells.UNKNOWN if row.memory_suggested_mib is None else units.format_mib(row.memory_suggested_mib),
        cells.percent(row.compute_request_percent) if asks else cells.NONE,
        peak(cells.percent(row.compute_peak_percent), row.compute_suggested_percent),
        cells.percent(row.compute_suggested_percent) if asks else cells.NONE,
    )
