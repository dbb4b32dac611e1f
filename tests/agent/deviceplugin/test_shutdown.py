"""The whole agent, told to stop while a pod is bound and not yet started."""

import pathlib
import tempfile
import threading
import time

from agent import detect, main
from agent.deviceplugin import shutdown
from agent.node import kubelet, pod_cache
from deploy.local.standin import devices
from gpuslice.api import names, records
from gpuslice.server import addresses
from tests import fake_api
from tests.agent import helpers


def inventory(api):
    text = api.get("/api/v1/nodes/node")["metadata"].get("annotations", {}).get(names.INVENTORY)
    return text and records.decode(records.Inventory, text)


class Clock:
    """Stands still until the test moves it."""

    now = ticks = 0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.ticks += 1
        time.sleep(seconds)

    def wait_for_a_whole_round(self):
        before = self.ticks
        helpers.until(lambda: self.ticks > before + 1)


def test_it_marks_the_node_serves_a_bound_pod_and_then_ends(monkeypatch, caplog, watches):
    api, stopped, clock = fake_api.Server(), threading.Event(), Clock()
    api.put("/api/v1/nodes", {"metadata": {"name": "node"}})
    cache = pod_cache.NodePods(api.client, "node")
    monkeypatch.setattr(pod_cache, "NodePods", lambda *_: cache)  # to see when the agent knows of the pod
    monkeypatch.setattr(shutdown, "time", clock)
    with tempfile.TemporaryDirectory() as directory:  # pytest's own directories are too long for a socket
        root = pathlib.Path(directory)
        (root / "cards.yaml").write_text("cards: [{model: A10, memory: 1Gi, uuid: GPU-a}]")
        options = {
            "api": api.client,
            "node": "node",
            "source": detect.Hardware(root / "cards.yaml", "node", root, root).source,
            "paths": kubelet.Paths(root),
            "state_dir": root / "state",
            "health_address": addresses.Address("127.0.0.1", 0),
            "stopped": stopped,
        }
        agent = threading.Thread(target=main.run, kwargs=options, daemon=True)
        with devices.Manager(options["paths"]).serving() as manager:
            agent.start()
            helpers.until(lambda: inventory(api) and not inventory(api).draining)
            helpers.until(lambda: manager.counts().get(names.SLOT) == (4096, 4096))
            pod = helpers.pod("bound", main=7)
            api.put("/api/v1/pods", helpers.bound(pod))
            helpers.until(cache.live)
            stopped.set()
            helpers.until(lambda: inventory(api).draining)
            clock.wait_for_a_whole_round()
            clock.now = shutdown._QUIET_SECONDS + 1  # so that only the pod keeps it
            clock.wait_for_a_whole_round()
            assert agent.is_alive()

            manager.admit(pod)
            assert manager.start(pod.metadata.uid, "main")[names.MEMORY_VARIABLE] == "7"
            started = {"containerStatuses": [{"name": "main", "containerID": "c"}]}
            api.patch("/api/v1/namespaces/default/pods/bound", {"status": started})
            helpers.until(lambda: not agent.is_alive())
    assert "without a full drain" not in caplog.text
