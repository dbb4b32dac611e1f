"""What the command says when the URL does not lead to Prometheus's API."""

import base64
import http.server
import threading

import pytest
from click import testing

from cli import main
from cli.report import prometheus
from tests.webhook import servers

HTML = {"Content-Type": "text/html"}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked = (self.path.partition("?")[0], self.headers["Authorization"])
        status, headers, body = self.server.answer
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        running.place = f"127.0.0.1:{running.server_port}"
        yield running
        running.shutdown()


def refusal(url, *arguments):
    result = testing.CliRunner().invoke(main.main, ["report", *arguments], env={"GPUSLICE_PROMETHEUS": url})
    assert (result.stdout, type(result.exception)) == ("", SystemExit)
    assert "secret" not in result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((200, HTML, "<html>secret"), "answered with a web page (HTTP 200), perhaps to log in"),
        ((302, {"Location": "/login?secret"}, ""), "redirects (HTTP 302)"),
        ((401, HTML, "secret"), "refused access (HTTP 401); check USER:PASSWORD@"),
        ((404, {}, ""), "has no /api/v1/query (HTTP 404); end --prometheus with the server's path prefix"),
        ((503, {}, ""), "is not serving (HTTP 503)"),
        ((200, {}, "[]"), "did not answer as Prometheus does"),
        ((200, {}, '{"status": "success"}'), "did not tell its time"),
        ((422, {}, '{"status": "error", "error": "too\\u001b many"}'), "refused a query (too\\x1b many)"),
    ],
)
def test_another_answer_is_explained(server, answer, words):
    server.answer = answer
    assert f"Prometheus at http://{server.place}/p {words}" in refusal(f"http://me:secret@{server.place}/p/")


def test_the_prefix_and_the_credentials_are_sent_and_warnings_kept(server):
    server.answer = (200, {}, '{"status": "success", "warnings": ["partial"]}')
    client = prometheus.Client(f"http://me:p@ss%2Fé@{server.place}/p/")
    assert (client.query("up"), client.query("up"), client.warnings) == ([], [], ["partial"])
    assert server.asked == ("/p/api/v1/query", f"Basic {base64.b64encode('me:p@ss/é'.encode()).decode()}")


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("http://me:secret@{}", "Connection refused); check --prometheus"),
        ("me:secret@{}", "is not an HTTP URL"),
        ("ftp://me:secret@{}", "is not an HTTP URL"),
        ("http://me:secret@{}x", "is not an HTTP URL"),
        ("http://me:secret/1@{}", "write them as %2F"),
        ("http://{}?token=secret", "leave out the ?"),
    ],
)
def test_a_bad_url_is_explained(url, words):
    (port,) = servers.free_ports(1)
    assert words in refusal(url.format(f"127.0.0.1:{port}"))


@pytest.mark.parametrize("by", ["team", "label:", "label:a`b"])
def test_a_bad_grouping_is_a_usage_error(server, by):
    assert f"{by!r} is not namespace, queue or a label's key" in refusal(f"http://{server.place}", "--by", by)
