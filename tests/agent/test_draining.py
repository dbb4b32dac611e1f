"""The whole agent, told to stop while a pod is bound and not yet started."""

import pathlib
import tempfile
import threading
import time

import msgspec

from agent import draining, kubelet, service, simulated
from deploy.local.standin import devices
from gpuslice import addresses, names, objects, records, watching
from tests.agent import helpers


class Api(helpers.Api):
    publisher = inventory = None

    def follow(self, watch):
        """Takes the place of a watch's thread."""
        if watch._path.endswith("pods"):
            self.mirror = watch._mirror
        else:
            self.publisher = watch._mirror
            self.publisher.put(objects.Node(objects.Metadata("node")))
        watch.synced.set()
        return watch

    def annotate(self, path, annotations):
        self.publisher.put(objects.Node(objects.Metadata("node", annotations=annotations)))
        self.inventory = records.decode(records.Inventory, annotations[names.INVENTORY])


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


def test_it_marks_the_node_serves_a_bound_pod_and_then_ends(monkeypatch, caplog):
    api, stopped, clock = Api(), threading.Event(), Clock()
    monkeypatch.setattr(watching.Watch, "start", lambda watch: api.follow(watch))
    monkeypatch.setattr(draining, "time", clock)
    with tempfile.TemporaryDirectory() as directory:  # pytest's own directories are too long for a socket
        root = pathlib.Path(directory)
        (root / "cards.yaml").write_text("cards: [{model: A10, memory: 1Gi, uuid: GPU-a}]")
        options = {
            "api": api,
            "node": "node",
            "source": simulated.File(root / "cards.yaml", "node"),
            "paths": kubelet.Paths(root),
            "state_dir": root / "state",
            "health_address": addresses.Address("127.0.0.1", 0),
            "stopped": stopped,
        }
        agent = threading.Thread(target=service.run, kwargs=options, daemon=True)
        with devices.Manager(options["paths"]).serving() as manager:
            agent.start()
            helpers.until(lambda: api.inventory and not api.inventory.draining)
            helpers.until(lambda: manager.counts().get(names.SLOT) == (4096, 4096))
            pod = api.put(helpers.pod("bound", main=7))
            stopped.set()
            helpers.until(lambda: api.inventory.draining)
            clock.wait_for_a_whole_round()
            clock.now = draining._QUIET_SECONDS + 1  # so that only the pod keeps it
            clock.wait_for_a_whole_round()
            assert agent.is_alive()

            manager.admit(pod)
            assert manager.start(pod.metadata.uid, "main")[names.MEMORY_VARIABLE] == "7"
            started = msgspec.to_builtins(pod)
            started["status"] = {"containerStatuses": [{"name": "main", "containerID": "c"}]}
            api.mirror.put(msgspec.convert(started, api.mirror.watch._decoder.type))
            helpers.until(lambda: not agent.is_alive())
    assert "without a full drain" not in caplog.text
