"""A pod's account, as the kubelet mounts it."""

import subprocess
import sys

import pytest

from gpuslice.k8s import in_cluster

POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "443"}


@pytest.fixture
def mount(tmp_path):
    (tmp_path / "token").write_text("first\n")
    (tmp_path / "ca.crt").write_text("authority")
    return tmp_path


@pytest.mark.parametrize(("host", "url"), [("127.0.0.1", "127.0.0.1:443"), ("::1", "[::1]:443")])
def test_the_address_comes_from_the_pods_variables(mount, host, url):
    assert in_cluster.find(POD | {"KUBERNETES_SERVICE_HOST": host}, mount).host == f"https://{url}"


def test_a_replaced_token_is_used_and_a_missing_one_is_outlasted(mount):
    now = 0
    account = in_cluster.find(POD, mount, lambda: now)
    (mount / "token").unlink()
    now = in_cluster.REREAD_SECONDS
    assert account.headers() == {"Authorization": "Bearer first"}
    (mount / "token").write_text("second")
    assert account.headers() == {"Authorization": "Bearer second"}


@pytest.mark.parametrize("variables", [{}, POD | {"KUBERNETES_SERVICE_PORT": ""}])
def test_there_is_no_account_outside_a_pod(mount, variables):
    assert in_cluster.find(variables, mount) is None


@pytest.mark.parametrize("name", ["token", "ca.crt"])
def test_an_empty_or_missing_file_gives_no_account(mount, name):
    (mount / name).write_text("")
    assert in_cluster.find(POD, mount) is None
    (mount / name).unlink()
    assert in_cluster.find(POD, mount) is None


def test_the_agent_does_not_import_the_official_client_by_itself():
    script = "import sys, agent.main; print('kubernetes' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
