"""Makes a report from the series of the chart's recording rules."""

import collections
import datetime
import re
from collections.abc import Iterator

from cli.printers import cells
from cli.report import model, prometheus
from gpuslice.text import units

_SCRAPED, _STEP = "gpuslice:node_scraped:timestamp_seconds", "gpuslice:node_step:seconds"
_UNKNOWN_QUEUE = "?"  # as the rules write it
_SLACK_SECONDS = 600  # twice the longest evaluation interval
_LONGEST_GAP_SECONDS = 3600  # that the rules bridge
_ENOUGH_MEASURED = 0.9  # of a workload's time, for a size to be suggested
_MOST_NAMED = 5
_STATES = ("granted", "used", "measured")
_CONTAINER = ("namespace", "workload", "container")

_Values = dict[tuple[str, ...], float]


class _Window:
    """Every query ends at the same instant, by Prometheus's clock."""

    def __init__(self, client: prometheus.Client, seconds: int) -> None:
        self.client, self.seconds = client, seconds
        if not (now := client.query("vector(time())")):
            raise client.error("did not tell its time; check that --prometheus names a Prometheus")
        self.end = now[0].value

    def over(self, function: str, series: str) -> str:
        return f"{function}_over_time({series}[{self.seconds}s])"

    def values(self, expression: str, *labels: str) -> _Values:
        samples = self.client.query(expression, self.end)
        return {tuple(found.get(label, "") for label in labels): value for found, value in samples}

    def sums(self, expression: str, *labels: str) -> _Values:
        return self.values(f"sum by ({', '.join(labels)}) ({expression})", *labels)

    def card_seconds(self, state: str) -> str:
        return self.over("sum", f"gpuslice:workload_{state}:card_seconds")


def read(client: prometheus.Client, seconds: int, by: str) -> model.Report:
    """`by` is `namespace`, `queue` or `label:KEY`."""
    window = _Window(client, seconds)
    if not (first := window.values(f"min({window.over('min', _SCRAPED)})")):
        raise _without_history(window)
    warnings, start = list(_missing(window)), window.end - seconds
    if first[()] > start + min(_SLACK_SECONDS, seconds / 10):
        start = first[()]
        warnings.append(
            f"The history covers only the last {_span(window.end - start)} of --since {_span(seconds)}. "
            "Either the recording rules are that new, or Prometheus keeps no more: "
            "see its --storage.tsdb.retention.time and --storage.tsdb.retention.size."
        )
    hours, workloads = _card_hours(window, by), _workloads(window)
    if by.startswith("label:") and hours and not any(row.group for row in hours):
        warnings.append(f"No GPU pod had the label {by.removeprefix('label:')!r}.")
    warnings += [f"Prometheus says: {warning}" for warning in client.warnings]
    return model.Report(_moment(start), _moment(window.end), by, hours, workloads, warnings)


def _without_history(window: _Window) -> prometheus.PrometheusError:
    if window.values("count(gpuslice_card_info)"):
        return window.client.error(
            f"has gpuslice's metrics, but no {_SCRAPED} in the last {_span(window.seconds)}, so it lacks the "
            "recording rules; set the Helm value monitoring.alerts.enabled=true, with the "
            "monitoring.alerts.labels that it selects, or add the chart's recording-rules.yaml to rule_files"
        )
    return window.client.error(
        "has no metrics of gpuslice's agents; check that it is this cluster's, and set the Helm values "
        "monitoring.podMonitor.enabled=true and monitoring.alerts.enabled=true"
    )


def _missing(window: _Window) -> Iterator[str]:
    last, first = window.over("max", _SCRAPED), window.over("min", _SCRAPED)
    if (silent := window.end - window.values(f"max({last})")[()]) > _SLACK_SECONDS:
        yield f"Nothing was recorded in the last {_span(silent)}. Check Prometheus's targets and rules."
    counted = f"({window.over('sum', _STEP)} or 0 * {last})"
    if nodes := window.values(f"{last} - {first} - {counted} > {_LONGEST_GAP_SECONDS / 2}", "node"):
        yield f"Gaps of over an hour are not counted, and these nodes have some: {_some(nodes)}."
    old = "gpuslice_container_memory_granted_bytes unless on (node) gpuslice_pod_granted_cards"
    if nodes := window.sums(old, "node"):
        yield f"These nodes' pods are not counted, so upgrade their agents: {_some(nodes)}."
    if window.values('count(gpuslice_pod_granted_cards{exported_namespace!=""})'):
        yield "Pods count under the agent's namespace. Scrape gpuslice with honor_labels: true."


def _card_hours(window: _Window, by: str) -> list[model.CardHours]:
    granted, used, measured = (_by_group(window, window.card_seconds(state), by) for state in _STATES)
    queues = _only_queues(granted) if by == "queue" else {}
    totals: dict[tuple[str | None, str], list[float]] = collections.defaultdict(lambda: [0, 0, 0])
    for key in granted:
        namespace, name, card_model = key
        group = queues.get(namespace) if name == _UNKNOWN_QUEUE else name
        for index, seconds in enumerate((granted, used, measured)):
            totals[group, card_model][index] += seconds.get(key, 0) / 3600
    rows = (
        model.CardHours(
            *key, round(held, 4), round(use, 4) if known else None, round(max(held - known, 0), 4)
        )
        for key, (held, use, known) in totals.items()
    )
    return sorted(rows, key=lambda row: (-row.granted_card_hours, row.group or "", row.model))


def _by_group(window: _Window, expression: str, by: str) -> _Values:
    """By namespace, group and model."""
    label, _, key = by.partition(":")
    if key:
        pattern = f"(?:.*,)?{re.escape(key)}=([^,]*).*"
        expression = f'label_replace({expression}, "label", "$1", "labels", `{pattern}`)'
    return window.sums(expression, "namespace", label, "model")


def _only_queues(granted: _Values) -> dict[str, str]:
    """A namespace that has only been seen in one queue was in it also while no extender answered."""
    seen = collections.defaultdict(set)
    for namespace, queue, _ in granted:
        if queue != _UNKNOWN_QUEUE:
            seen[namespace].add(queue)
    return {namespace: queues.pop() for namespace, queues in seen.items() if len(queues) == 1}


def _workloads(window: _Window) -> list[model.Workload]:
    def each(function: str, name: str) -> _Values:
        return window.values(window.over(function, f"gpuslice:workload_{name}:max"), *_CONTAINER)

    memory, memory_peaks = each("last", "memory_granted_bytes"), each("max", "memory_used_bytes")
    cores, core_peaks = each("last", "compute_granted_ratio"), each("max", "compute_used_ratio")
    samples, memory_samples = each("count", "memory_granted_bytes"), each("count", "memory_used_bytes")
    granted, measured = (
        window.sums(window.card_seconds(state), "namespace", "workload") for state in ("granted", "measured")
    )
    rows = []
    for key in sorted(memory):
        request, core = round(memory[key] / units.MIB), round(cores.get(key, 0) * 100)
        peak = round(memory_peaks[key] / units.MIB) if key in memory_peaks else None
        core_peak = round(core_peaks[key] * 100) if key in core_peaks else None
        all_known = measured.get(key[:2], 0) >= _ENOUGH_MEASURED * granted.get(key[:2], 0)
        memory_known = all_known or memory_samples.get(key, 0) >= _ENOUGH_MEASURED * samples.get(key, 0)
        size = model.suggested_memory(request, peak) if peak is not None and memory_known else None
        core_size = model.suggested_core(core, core_peak) if core_peak is not None and all_known else None
        rows.append(model.Workload(key[0], key[1], key[2], request, peak, size, core, core_peak, core_size))
    return rows


def _some(nodes: _Values) -> str:
    names = sorted(name for (name,) in nodes)
    more = f" and {cells.count(len(names) - _MOST_NAMED, 'other')}" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _span(seconds: float) -> str:
    return units.format_seconds(int(seconds if seconds < _SLACK_SECONDS else seconds // 60 * 60))


def _moment(seconds: float) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(int(seconds), datetime.UTC)
