"""What the components' Prometheus metrics have in common."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import prometheus_client
from prometheus_client import core, registry

Family = core.Metric
Labels = tuple[str, ...]
Page = Callable[[], bytes]

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
CALL_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]


def histogram(
    name: str, meaning: str, labels: Sequence[str] = (), buckets: Sequence[float] = CALL_SECONDS
) -> prometheus_client.Histogram:
    return prometheus_client.Histogram(
        f"gpuslice_{name}_duration_seconds", meaning, labels, buckets=buckets, registry=None
    )


def counter(name: str, meaning: str, labels: Sequence[str] = ()) -> prometheus_client.Counter:
    return prometheus_client.Counter(f"gpuslice_{name}_total", meaning, labels, registry=None)


def gauge(name: str, meaning: str, labels: Sequence[str], values: Mapping[Labels, float]) -> Family:
    family = core.GaugeMetricFamily(f"gpuslice_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def of_policies(problems: Mapping[str, str]) -> Iterator[Family]:
    yield gauge("policy_errors", "Policy ConfigMaps whose data is not in force.", (), {(): len(problems)})
    named: dict[Labels, float] = {(name,): 1 for name in problems}
    yield gauge("policy_error_info", "A policy ConfigMap whose data is not in force.", ["configmap"], named)


def page(kept: Iterable[registry.Collector], state: Callable[[], Iterable[Family]]) -> Page:
    """`state` is asked at each scrape, so a series ends with the thing that it describes."""
    collectors = [*kept, prometheus_client.ProcessCollector(registry=None)]

    class Everything(registry.Collector):
        def collect(self) -> Iterator[Family]:
            for collector in collectors:
                yield from collector.collect()
            yield from state()

    found = prometheus_client.CollectorRegistry()
    found.register(Everything())
    return lambda: prometheus_client.generate_latest(found)
