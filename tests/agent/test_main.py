"""The whole agent, with a simulated card and the stand-in kubelet."""

import contextlib
import pathlib
import tempfile
import threading
import types
from concurrent import futures

import pytest
import urllib3

from agent import detect, main
from agent.controllers import capacity_publisher, health_events, inventory, usage_lease, usage_monitor
from agent.deviceplugin import plugin, shutdown
from agent.node import kubelet, rpc
from deploy.local.standin import devices
from gpuslice.server import addresses, healthz, loops
from tests import fake_api
from tests.agent import helpers


class Limiter:
    level = "driver"

    def covers(self, uuid):
        return True

    def starting(self, uuid):
        return False

    def step(self, cards, containers):
        pass

    def stop(self):
        pass


@pytest.fixture
def agent(monkeypatch, watches):
    api, stopped, servers, serve = fake_api.Server(), threading.Event(), [], healthz.serve
    api.put("/api/v1/nodes", {"metadata": {"name": "node"}})
    monkeypatch.setattr(healthz, "serve", lambda *args: servers.append(serve(*args)) or servers[0])
    monkeypatch.setattr(shutdown, "drain", lambda *_: None)
    monkeypatch.setattr(loops, "_started", set())

    def get(path):
        response = urllib3.request("GET", f"http://127.0.0.1:{servers[0].server_port}{path}")
        return response.status, response.data.decode()

    with contextlib.ExitStack() as stack:
        # pytest's own directories are too long for a socket.
        root = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (root / "cards.yaml").write_text("cards: [{model: A10, memory: 1Gi, uuid: GPU-a}]")
        stack.enter_context(devices.Manager(kubelet.Paths(root)).serving())
        pool = stack.enter_context(futures.ThreadPoolExecutor())
        stack.callback(stopped.set)

        def start():
            return pool.submit(
                main.run,
                api=api.client,
                node="node",
                paths=kubelet.Paths(root),
                state_dir=root / "state",
                health_address=addresses.Address("127.0.0.1", 0),
                stopped=stopped,
                source=hardware.source,
                meter=hardware.meter,
                make_means=hardware.make_means,
            )

        def wait_until_ready():
            helpers.until(lambda: servers and get("/readyz")[0] == 200)

        hardware = detect.Hardware(root / "cards.yaml", "node", root, root)
        hardware.make_means = lambda *_: [Limiter()]
        yield types.SimpleNamespace(
            api=api, hardware=hardware, start=start, get=get, wait_until_ready=wait_until_ready
        )


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    ("name", "owner", "called_by_its_step"),
    [
        ("reading the cards", "source", "read"),
        ("publishing the inventory", inventory.Publisher, "publish"),
        ("publishing the node's capacity", capacity_publisher.CapacityPublisher, "_step"),
        ("reporting failed cards", health_events.HealthEvents, "step"),
        ("publishing usage", usage_lease.LeaseWriter, "step"),
        ("watching usage", usage_monitor.UsageMonitor, "measure"),
        ("limiting at level driver", Limiter, "step"),
        ("registering with the kubelet", plugin.Plugin, "keep_registered"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_dead_loop_fails_the_liveness_probe(agent, monkeypatch, name, owner, called_by_its_step):
    owner = agent.hardware.source if owner == "source" else owner
    broken, working = threading.Event(), getattr(owner, called_by_its_step)

    def step(*args):
        if broken.is_set():
            raise SystemExit  # which no loop survives
        return working(*args)

    monkeypatch.setattr(owner, called_by_its_step, step)
    agent.start()
    agent.wait_until_ready()
    assert agent.get("/healthz") == (200, "ok\n")
    broken.set()
    helpers.until(lambda: agent.get("/healthz")[0] != 200)
    assert agent.get("/healthz") == (503, f"these loops have stopped working: {name}\n")


def test_a_socket_that_cannot_be_served_ends_the_agent_with_the_reason(agent, monkeypatch):
    def refuse(*_):
        raise rpc.RpcError("cannot listen on it")

    monkeypatch.setattr(rpc, "Server", refuse)
    with pytest.raises(main.StartError, match="cannot listen on it"):
        agent.start().result()


def test_a_refused_inventory_makes_the_agent_unready_but_not_dead(agent, caplog):
    agent.api.fail(403, "patch", "/api/v1/nodes/node", message="forbidden")
    agent.start()
    helpers.until(lambda: len(agent.api.sent("patch", "/api/v1/nodes/node")) >= 3)
    helpers.until(lambda: "forbidden" in agent.get("/readyz")[1])
    assert agent.get("/healthz")[0] == 200
    assert caplog.text.count("cannot publish the inventory") == 1
    agent.api.recover()
    agent.wait_until_ready()


def test_a_limiters_level_is_published(agent):
    agent.start()
    agent.wait_until_ready()
    assert 'level="driver"' in agent.get("/metrics")[1]
