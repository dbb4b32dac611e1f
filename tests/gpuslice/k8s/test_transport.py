import json
import socket
import sys

import pytest
import urllib3

from gpuslice.k8s import kube, transport
from tests import fake_api

PROXY = {"HTTPS_PROXY": "http://proxy.test:3128"}


@pytest.mark.parametrize(
    ("server", "no_proxy", "direct"),
    [
        ("https://10.96.0.1:443", "", False),
        ("https://10.96.0.1:443", "a.test, 10.96.0.0/12", True),
        ("https://10.128.0.1", "10.96.0.0/12", False),
        ("https://10.96.0.1", "10.96.0.1:443", True),
        ("https://10.96.0.1:6443", "10.96.0.1:443", False),
        ("https://[fd00::1]:443", "fd00::/108", True),
        ("https://[fd00::1]:443", "[fd00::1]:443", True),
        ("https://[fd00::443]:443", "fd00::443", True),
        ("https://api.corp.test", "CORP.test", True),
        ("https://api.corp.test", "*.corp.test", True),
        ("https://corp.test", ".corp.test", False),
        ("https://notcorp.test", "corp.test,", False),
        ("https://api.test", "*", True),
        ("https://127.0.0.1:6443", "", True),
        ("https://[::1]:6443", "", True),
    ],
)
def test_no_proxy_is_read_as_kubectl_reads_it(server, no_proxy, direct):
    assert transport.proxy_for(server, PROXY | {"no_proxy": no_proxy}) == (
        None if direct else PROXY["HTTPS_PROXY"]
    )


def test_the_proxy_for_plain_http_is_not_used_for_https():
    assert transport.proxy_for("https://api.test", {"HTTP_PROXY": "http://proxy.test"}) is None


def kubeconfig(tmp_path, cluster, user=None):
    config = {
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": user or {"token": "test"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    (tmp_path / "config").write_text(json.dumps(config))
    return tmp_path / "config"


def test_a_kubeconfigs_own_proxy_gets_the_call_even_for_an_exempt_server(tmp_path, monkeypatch):
    server, proxy = fake_api.Server(), fake_api.Server()
    monkeypatch.setenv("NO_PROXY", "*")
    kube.connect(kubeconfig(tmp_path, {"server": server.url, "proxy-url": proxy.url})).get("/api/v1/pods")
    assert (len(proxy.requests), len(server.requests)) == (1, 0)


def test_a_socks_proxy_is_refused_without_its_password(tmp_path):
    config = kubeconfig(
        tmp_path, {"server": "https://127.0.0.1:1", "proxy-url": "socks5://me:secret@127.0.0.1:2"}
    )
    with pytest.raises(kube.ApiError, match="uses socks5; use an HTTP proxy") as raised:
        kube.connect(config)
    assert "secret" not in str(raised.value)


def test_an_expired_login_is_named_and_nothing_is_sent_anonymously(tmp_path):
    server, marker = fake_api.Server(), tmp_path / "logged-in"
    status = {"token": "t", "expirationTimestamp": "2001-01-01T00:00:00Z"}
    credential = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status}
    script = "import os, sys; os.path.exists(sys.argv[2]) or sys.exit('SSO expired'); print(sys.argv[1])"
    plugin = {"apiVersion": credential["apiVersion"], "command": sys.executable}
    user = {"exec": plugin | {"args": ["-c", script, json.dumps(credential), str(marker)]}}
    config = kubeconfig(tmp_path, {"server": server.url}, user)
    with pytest.raises(kube.ApiError, match=r"SSO expired\. Log in again"):
        kube.connect(config)
    marker.touch()
    api = kube.connect(config)
    marker.unlink()
    with pytest.raises(kube.ApiError, match=r"SSO expired\. Log in again"):
        api.get("/api/v1/pods")
    assert not server.requests


def test_connections_are_kept_alive():
    url = fake_api.Server().url
    response = transport.pool(url).request("GET", f"{url}/api/v1/pods", preload_content=False)
    assert response.connection.sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


def test_a_command_acts_as_the_user_that_the_kubeconfig_names(tmp_path, monkeypatch):
    user = {"token": "t", "as": "viewer", "as-groups": ["a", "b"], "as-user-extra": {"x/y": ["z"]}}
    api, sent = kube.connect(kubeconfig(tmp_path, {"server": "http://127.0.0.1:1"}, user)), []

    def answer(*_, headers, **__):
        sent.extend(header for header in headers.items() if header[0].startswith("Impersonate"))
        return urllib3.HTTPResponse(b"{}", status=200)

    monkeypatch.setattr(api._pool, "request", answer)
    api.get("/version")
    groups = [("Impersonate-Group", group) for group in "ab"]
    assert sent == [("Impersonate-User", "viewer"), *groups, ("Impersonate-Extra-x%2Fy", "z")]
