"""A scripted history in a real Prometheus, which evaluates the chart's recording rules over it.

It goes in by remote write, which unlike a backfill can carry the markers with which a scrape ends a series.
"""

import collections
import contextlib
import struct
import subprocess
import urllib.parse
from typing import NamedTuple

import urllib3
import yaml

from deploy.local import layout, prometheus
from deploy.local.artifacts import tools
from deploy.local.components import charts
from tests.cluster.workspace import until
from tests.webhook import servers

(GROUP,) = yaml.safe_load((charts.CHART / "recording-rules.yaml").read_text())["groups"]
MINUTE, HOUR, GI = 60, 3600, 2**30
A100, MIG = "NVIDIA A100", "NVIDIA A100 MIG 1g.10gb"
_STALE = struct.pack("<Q", 0x7FF0000000000002)


class Share(NamedTuple):
    """A pod for as long as nothing about it changes. Times are seconds since the history began."""

    namespace: str
    pod: str
    workload: str
    start: float
    end: float
    memory: float  # this and the next are in Gi, of a card of 80
    used: float | None
    core: float = 0
    used_core: float | None = 0
    labels: str = ""
    node: str = "a"
    model: str = A100
    uid: str = ""
    card: int = 0

    def cards(self, memory, core):
        return 1 / 7 if self.model == MIG else max(memory / 80, core)

    @property
    def measured(self):
        return None not in (self.used, self.used_core)

    def series(self):
        pod = {"uuid": f"GPU-{self.node}{self.card}", "uid": self.uid or self.pod}
        named = {"namespace": self.namespace, "pod": self.pod}
        about = {"workload": self.workload, "model": self.model, "labels": self.labels}
        yield "pod_granted_cards", pod | named | about, self.cards(self.memory, self.core)
        if self.measured:
            yield "pod_used_cards", pod, self.cards(self.used, self.used_core)
        container = named | {"uuid": pod["uuid"], "container": "main"}
        yield "container_memory_granted_bytes", container, self.memory * GI
        yield "container_compute_granted_ratio", container, self.core
        if self.used is not None:
            yield "container_memory_used_bytes", container, self.used * GI
        if self.used_core is not None:
            yield "container_compute_used_ratio", container, self.used_core


class Target(NamedTuple):
    """One life of an agent, or of an extender if it has no node."""

    node: str
    start: float
    end: float
    lingers: bool = False  # no marker ends its series, as when Prometheus restarts


class History(NamedTuple):
    shares: list[Share]
    targets: list[Target]
    queues: list[tuple[str, str, float, float]]  # namespace, queue, start and end
    seconds: int

    def scrapes(self, interval):
        """By the labels of a series, its samples."""
        found = collections.defaultdict(list)
        for number, target in enumerate(self.targets):
            own = {
                "instance": f"10.0.0.{number}",
                "pod": f"gpuslice-{number}",
                "namespace": "gpuslice-system",
            }
            own |= {"node": target.node or "control", "container": "agent" if target.node else "extender"}
            before = {}
            for at in range(int(target.start) + number, int(target.end) + interval, interval):
                if at >= target.end and (target.lingers or at >= self.seconds):
                    break
                page = self._page(target, at) if at < target.end else ()
                now = {_key(f"gpuslice_{name}", own | labels): value for name, labels, value in page}
                for key in before | now:
                    found[key].append((at, now.get(key)))
                before = now
        return found

    def _page(self, target, at):
        if target.node:
            yield "card_memory_granted_bytes", {"uuid": f"GPU-{target.node}"}, 0
            yield "card_info", {"uuid": f"GPU-{target.node}"}, 1
            for share in self.shares:
                if share.node == target.node and share.start <= at < share.end:
                    yield from share.series()
            return
        yield "extender_leader", {}, 1
        for namespace, queue, start, end in self.queues:
            if start <= at < end:
                yield "namespace_queue_info", {"namespace": namespace, "queue": queue}, 1
                yield "queue_waiting_pods", {"queue": queue}, 0


@contextlib.contextmanager
def running(directory, *flags):
    (port,) = servers.free_ports(1)
    (directory / "config.yaml").write_text("{}")
    command = [
        *layout.ENDS_WITH_PARENT,
        tools.prometheus(),
        "--config.file=config.yaml",
        f"--web.listen-address=127.0.0.1:{port}",
        "--web.enable-remote-write-receiver",
        "--storage.tsdb.min-block-duration=2d",  # samples may be half of this older than the newest
        *flags,
    ]
    with (
        (directory / "log").open("w") as log,
        subprocess.Popen(command, cwd=directory, stderr=log) as process,
    ):
        try:
            server = prometheus.Server(port)
            until(server.is_ready, lambda: f"Prometheus: {(directory / 'log').read_text()}")
            yield server
        finally:
            process.kill()


def scrape(server, history, began, interval):
    _write(server, history.scrapes(interval), began)


def evaluate(server, history, began, interval):
    """Each rule reads only those before it, so one can be evaluated over all of the time at once."""
    times = range(7, history.seconds, interval)
    for rule in GROUP["rules"]:
        asked = {"query": rule["expr"], "start": began + times[0], "end": began + times[-1], "step": interval}
        recorded = {}
        for series in server.get(f"query_range?{urllib.parse.urlencode(asked)}")["result"]:
            values = {at - began: float(value) for at, value in series["values"]}
            recorded[_key(rule["record"], series["metric"])] = [
                (at, values.get(at)) for at in times if at in values or at - interval in values
            ]
        _write(server, recorded, began)


def _key(name, labels):
    return tuple(sorted((key, value) for key, value in (labels | {"__name__": name}).items() if value))


def _write(server, series, began):
    def sample(at, value):
        number = _STALE if value is None else struct.pack("<d", value)
        return _field(2, b"\x09" + number + b"\x10" + _varint((began + at) * 1000))

    def label(name, value):
        return _field(1, _field(1, name.encode()) + _field(2, value.encode()))

    message = b"".join(
        _field(1, b"".join([*(label(*pair) for pair in key), *(sample(*pair) for pair in samples)]))
        for key, samples in series.items()
    )
    if message:
        literal = _varint(len(message)) + b"\xfc" + struct.pack("<I", len(message) - 1) + message  # Snappy's
        response = urllib3.request("POST", f"{server.url}/api/v1/write", body=literal, timeout=300)
        assert response.status == 204, response.data


def _field(number, content):
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
