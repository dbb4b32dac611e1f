"""The time of a filter call over HTTP with a full, changing ledger, against a route that decides nothing."""

import contextlib
import gc
import http.client
import json
import random
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

import click
import msgspec

from bench.support import idle, scale, tenants
from deploy.local.sandbox import ports
from extender.scheduler import cycle, long_searches
from gpuslice.api import names, objects, reasons, records
from policies.api import policy_set

_PODS_PER_NODE = 20
_WARM_UP_CALLS = 500
_START_SECONDS = 300


@contextlib.contextmanager
def _server(module: str, *arguments: int) -> Iterator[http.client.HTTPConnection]:
    with ports.reserve() as reserved:
        port = reserved.getsockname()[1]
        with subprocess.Popen([sys.executable, "-m", module, str(port), *map(str, arguments)]) as process:
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=_START_SECONDS)
            try:
                while process.poll() is None and not connection.sock:
                    with contextlib.suppress(ConnectionRefusedError):
                        time.sleep(0.1)
                        connection.connect()
                yield connection
            finally:
                connection.close()
                process.terminate()


def _post(connection: http.client.HTTPConnection, path: str, body: bytes) -> tuple[float, bytes]:
    began = time.perf_counter()
    connection.request("POST", path, body)
    answer = connection.getresponse().read()
    return (time.perf_counter() - began) * 1000, answer


def _measure(nodes: int, calls: int) -> dict[str, float]:
    rng = random.Random(3)
    offered = [scale.node_name(number) for number in range(nodes)]
    ours, baseline, cold, placed = [], [], [], 0
    with (
        _server("bench.support.filled_extender", nodes, nodes * _PODS_PER_NODE) as real,
        _server(idle.__name__) as empty,
    ):
        for call in range(-_WARM_UP_CALLS, calls):
            pod = tenants.admitted(rng, f"new-{call}")
            start = rng.randrange(nodes)  # the scheduler's order differs from call to call
            body = msgspec.json.encode(
                {"Pod": pod, "Nodes": None, "NodeNames": offered[start:] + offered[:start]}
            )
            milliseconds, answer = _post(real, "/filter", body)
            idle_milliseconds, _ = _post(empty, "/filter", body)
            _post(real, "/change", b"")
            if call < 0:
                cold.append(milliseconds)
            else:
                ours.append(milliseconds)
                baseline.append(idle_milliseconds)
                placed += bool(json.loads(answer)["NodeNames"])
    figures = {"p50": statistics.median(ours), "p99": scale.percentile(ours, 99), "max": max(ours)}
    figures["warmUpP99"] = scale.percentile(cold[1:], 99)  # the very first call also waits for the start
    figures |= {"baselineP50": statistics.median(baseline), "baselineP99": scale.percentile(baseline, 99)}
    return {name: round(figure, 2) for name, figure in figures.items()} | {"placed": placed}


def _sixteen_containers(rng: random.Random) -> tuple[float, float, float, bool]:
    """For 16 unequal containers that only just fit, or just do not fit, 16 used cards: the time of its
    filter, of its whole search, and of another pod's slowest filter meanwhile, and whether it gave up."""
    sizes = [rng.randint(3000, 12_000) for _ in range(16)]
    rooms = [size + rng.randint(-300, 900) for size in sizes]
    if rng.random() < 0.5:  # two to a card, beside eight cards that are nearly full
        rooms = [one + other for one, other in zip(rooms[::2], rooms[1::2], strict=True)] + [2000] * 8
    cards = scale.cards(0) + scale.cards(4)
    node = scale.node(0)
    node["metadata"]["annotations"][names.INVENTORY] = records.encode(records.Inventory(cards))
    policies = policy_set.PolicySet()
    scheduler = cycle.Scheduler(lambda: policies, defer_searches=True)
    scheduler.put_node(msgspec.convert(node, objects.Node))
    slot = objects.Resources(limits={names.SLOT: "1"})
    taken = zip(cards, rng.sample(rooms, 16), strict=True)
    shares = tuple(records.Share(card.uuid, max(card.memory_mib - room, 1)) for card, room in taken)
    placed = {names.PLACEMENT: records.encode(records.Placement({"main": shares}))}
    spec = objects.PodSpec([objects.Container("main", slot)], node_name=scale.node_name(0))
    scheduler.put_pod(objects.Pod(objects.Metadata(uid="running", annotations=placed), spec))
    intent = records.Intent({f"c{n}": (records.Ask(size),) for n, size in enumerate(sizes)})
    pod = objects.Pod(
        objects.Metadata(uid="large", annotations={names.INTENT: records.encode(intent)}),
        objects.PodSpec([objects.Container(name, slot) for name in intent.containers]),
    )
    other = msgspec.convert(tenants.admitted(random.Random(0), "other"), objects.Pod)
    scheduler.put_node(msgspec.convert(scale.node(1), objects.Node))

    def filtered(subject: objects.Pod, node: int) -> tuple[float, cycle.Verdict]:
        began = time.perf_counter()
        verdict = scheduler.filter(subject, [scale.node_name(node)], 0)
        return (time.perf_counter() - began) * 1000, verdict

    filtered(other, 1)
    began, meanwhile = time.perf_counter(), [0.0]
    first, _ = filtered(pod, 0)
    searching = threading.Thread(target=scheduler.search, args=(0,))
    searching.start()
    while searching.is_alive():
        meanwhile.append(filtered(other, 1)[0])
        searching.join(0.01)
    whole = (time.perf_counter() - began) * 1000
    last, verdict = filtered(pod, 0)
    gave_up = reasons.Reason.TOO_COMPLEX.value in verdict.refused.values()
    return max(first, last), whole, max(meanwhile), gave_up


@click.command(help=__doc__)
@click.option("--nodes", type=click.IntRange(min=100), default=5000)
@click.option("--calls", type=click.IntRange(min=100), default=3000)
def command(nodes: int, calls: int) -> None:
    gc.freeze()  # a collection in this client would count for whichever server it was waiting on
    large, small = _measure(nodes, calls), _measure(nodes // 10, calls)
    rng = random.Random(4)
    sys.setswitchinterval(long_searches.SWITCH_SECONDS)
    times, wholes, others, gave_up = zip(*(_sixteen_containers(rng) for _ in range(100)), strict=True)
    result = {
        "benchmark": "decide",
        "nodes": nodes,
        "pods": nodes * _PODS_PER_NODE,
        "milliseconds": large,
        "atATenth": small,
        "sixteenContainersWorstMs": round(max(times), 1),
        "sixteenContainersSearchMs": round(max(wholes), 1),
        "othersMeanwhileWorstMs": round(max(others), 1),
        "sixteenContainersUndecided": sum(gave_up),
        "scaling": round(large["p99"] / small["p99"], 2),
        "ratio": round(large["p99"] / large["baselineP99"], 2),
    }
    click.echo(json.dumps(result))
