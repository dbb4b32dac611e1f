"""What gangs rely on in kube-scheduler. The extender here is the test's own, and holds every bind."""

import http.server
import json
import queue
import threading

import yaml

from bench.support import scale
from deploy.local import cluster as local_cluster
from tests import lanes
from tests.cluster import workspace


class Holding(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = {"NodeNames": asked.get("NodeNames")}
        if self.path == "/bind":
            self.server.binds.put((asked["PodName"], fail := threading.Event()))
            fail.wait(workspace.TIMEOUT_SECONDS)
            answer = {"Error": "given up"}
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


def test_a_bind_that_waits_keeps_its_cpu_and_one_that_fails_gives_it_back():
    with (
        lanes.running(local_cluster.Options(node=False)) as local,
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Holding) as server,
    ):
        server.binds = queue.SimpleQueue()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        local.stop("scheduler")
        settings = yaml.safe_load((local.processes.state.directory / "scheduler.yaml").read_text())
        settings["extenders"][0]["urlPrefix"] = f"http://127.0.0.1:{server.server_port}"
        local.processes.state.write("scheduler.yaml", yaml.safe_dump(settings))
        local.start("scheduler")
        local.api.create("/api/v1/nodes", scale.node(0))  # of 96 CPUs
        space = workspace.Workspace(local, "binds")

        def create(name, **spec):
            asks = workspace.container(memory="1Gi", limits={"cpu": "40"})
            space.create(workspace.pod(name, asks, **spec))

        for name in ("a", "b"):
            create(name)
        waiting = dict(server.binds.get(timeout=workspace.TIMEOUT_SECONDS) for _ in "ab")
        # It is tried again before `a`, and evicts nobody.
        first = {"metadata": {"name": "first"}, "value": 1, "preemptionPolicy": "Never"}
        local.api.create("/apis/scheduling.k8s.io/v1/priorityclasses", first)
        create("c", priorityClassName="first")
        assert "Insufficient cpu" in space.why_waiting("c")

        waiting["a"].set()
        assert server.binds.get(timeout=workspace.TIMEOUT_SECONDS)[0] == "c"
        server.shutdown()
