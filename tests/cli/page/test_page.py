"""The page's server and feed, without a browser or a cluster."""

import contextlib
import http.client
import json
import signal
import socket
import subprocess
import threading
import urllib.parse

import pytest
from click import testing

from cli import main
from cli.cluster import model
from cli.page import feed, server
from gpuslice.k8s import kube
from tests.webhook import servers


class View:
    def __init__(self, overview):
        self.ready, self.version, self._overview = threading.Event(), 0, overview
        self.ready.set()

    def set(self, overview):
        self._overview, self.version = overview, self.version + 1

    def wait(self, version, seconds):
        return self.version

    def overview(self):
        return self._overview


def nodes(**faults):
    return model.Overview(nodes=[model.Node(name=name, fault=fault) for name, fault in faults.items()])


def why(namespace, pod):
    if pod == "gone":
        raise kube.ApiError(404, "no such pod")
    return [namespace, pod]


@pytest.fixture(scope="module")
def running():
    view = View(nodes(a=""))
    view.wait = lambda *_: threading.Event().wait()
    with server.Server(0, feed.Feed(view), why) as made:
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        yield made
        made.shutdown()


@contextlib.contextmanager
def ask(running, path, method="GET", **headers):
    with contextlib.closing(http.client.HTTPConnection(*running.server_address)) as connection:
        connection.request(method, path, headers=headers)
        with connection.getresponse() as response:
            yield response


def test_the_page_is_on_loopback_and_locked_to_its_origin(running):
    assert running.server_address[0] == "127.0.0.1"
    with ask(running, "/?namespace=a", Origin="http://elsewhere.invalid") as response:
        assert b"<title>gpuslice</title>" in response.read()
        policy = response.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy
        assert "unsafe" not in policy
        assert not [name for name in response.headers if name.lower().startswith("access-control")]


@pytest.mark.parametrize("path", ["/", "/events", "/why?pod=a/b"])
@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:9000", 200),
        ("[::1]:80", 200),
        ("elsewhere.invalid", 403),
        ("localhost.elsewhere.invalid", 403),
        ("127.0.0.1:80@elsewhere.invalid", 403),
        ("", 403),
    ],
)
def test_only_its_own_host_names_are_answered(running, path, host, status):
    with ask(running, path, Host=host) as response:
        assert response.status == status


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE", "OPTIONS"])
def test_only_get_is_answered(running, method):
    with ask(running, "/events", method) as response:
        assert response.status == 501


@pytest.mark.parametrize("path", ["/../server.py", "/%2e%2e/server.py", "/static/main.js"])
def test_no_other_file_is_served(running, path):
    with ask(running, path) as response:
        assert response.status == 404


@pytest.mark.parametrize(
    ("pod", "site", "status", "said"),
    [
        ("a/b.c", "same-origin", 200, b'["a","b.c"]'),
        ("a/gone", "same-origin", 502, b"no such pod"),
        ("a/..", "same-origin", 400, b"NAMESPACE/NAME"),
        ("a/b/log", "same-origin", 400, b"NAMESPACE/NAME"),
        ("a/b", "same-site", 403, b"Only the page"),
    ],
)
def test_why_is_answered_for_a_pods_name_and_only_to_the_page(running, pod, site, status, said):
    with ask(running, f"/why?pod={pod}", **{"Sec-Fetch-Site": site}) as response:
        assert response.status == status
        assert said in response.read()


def test_the_feed_sends_everything_and_then_only_changes():
    view = View(nodes(a="", b=""))
    updates = feed.Feed(view, pause_seconds=0).updates()
    first = json.loads(next(updates))
    assert (first["names"], len(first["nodes"]), first["rest"]["waiting"]) == (["a", "b"], 2, [])
    assert next(updates) is None

    view.set(nodes(a="", b="broken"))
    (only,) = json.loads(next(updates)).values()
    assert [(item["node"]["name"], item["node"]["fault"]) for item in only] == [("b", "broken")]

    view.set(nodes(b="broken"))
    assert json.loads(next(updates)) == {"names": ["b"]}


def test_an_empty_cluster_replaces_what_a_page_had_before():
    assert json.loads(next(feed.Feed(View(nodes())).updates()))["names"] == []


def test_a_pod_whose_card_is_not_on_the_map_is_listed():
    def pod(name, node, index):
        share = model.Tenant(namespace="n", pod=name, container="c", node=node, uuid="u", index=index)
        return model.Pod(namespace="n", name=name, uid=name, phase="", created="", node=node, shares=[share])

    pods = [pod("seen", "a", 0), pod("unseen", "b", None), pod("late", "", None)]
    rest = json.loads(next(feed.Feed(View(model.Overview(pods=pods))).updates()))["rest"]
    assert [[item["name"] for item in rest[key]] for key in ("unmapped", "waiting")] == [["unseen"], ["late"]]


def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, servers.absent_cluster(tmp_path) as kubeconfig:
        port = taken.getsockname()[1]
        result = testing.CliRunner().invoke(main.main, ["ui", f"--kubeconfig={kubeconfig}", f"--port={port}"])
    assert result.exit_code == 1
    assert f"cannot listen on 127.0.0.1:{port}" in result.output
    assert "--port" in result.output


def test_without_a_cluster_the_page_says_so_and_ctrl_c_ends_it_quietly(tmp_path):
    with servers.absent_cluster(tmp_path) as kubeconfig:
        command = [*servers.INTERRUPTIBLE, "ui", f"--kubeconfig={kubeconfig}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            try:
                address = urllib.parse.urlsplit(process.stdout.readline().strip()).netloc
                with contextlib.closing(http.client.HTTPConnection(address)) as connection:
                    connection.request("GET", "/events")
                    first = next(line for line in connection.getresponse() if line.startswith(b"data: "))
            finally:
                process.send_signal(signal.SIGINT)
            assert (*process.communicate(), process.returncode) == ("", "", 0)
    assert b"The API server does not answer" in first
