"""Installs the first release from git's history, and upgrades it to this checkout while pods come and go."""

import io
import subprocess
import tarfile
import tempfile
import time
from concurrent import futures
from pathlib import Path

from bench.soaking import load
from deploy.local import cluster, layout, messages
from deploy.local.gpu_node import card_files

RELEASE = "fddd902"
_PODS_BEFORE_AND_AFTER = 15


def install_release(local: cluster.Cluster, cards: card_files.Cards) -> None:
    archive = subprocess.run(["git", "archive", RELEASE], cwd=layout.CHECKOUT, capture_output=True)
    if archive.returncode or not local.release:
        raise messages.Unavailable(f"the upgrade needs the real kubelet, and commit {RELEASE} in git")
    with tempfile.TemporaryDirectory() as directory, tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(directory, filter="data")
        local.release.uninstall()
        layout.replace_file(local.release.cards_file, card_files.dump(cards))  # it knows no `minor`
        local.release.install_from(Path(directory), RELEASE)
    local.wait_ready()


def under_load(local: cluster.Cluster, pods: load.Load) -> None:
    """Pods that the release started must still run afterwards."""
    assert local.release

    def some_pods() -> None:
        goal = pods.created.total() + _PODS_BEFORE_AND_AFTER
        while pods.created.total() < goal:
            pods.step()

    kept = pods.start_lasting(2)
    some_pods()
    local.release.apply()
    with futures.ThreadPoolExecutor(1) as pool:
        rollout = pool.submit(local.wait_ready)
        while not rollout.done():
            pods.step()
            time.sleep(0.5)  # the new pods need the CPU to start
        rollout.result()
    some_pods()
    pods.remove(kept)
