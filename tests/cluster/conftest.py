"""The cluster that a lane shares. With CI=true, a cluster test that is skipped fails."""

import contextlib
import itertools
import os
from collections.abc import Generator, Iterator

import pytest

from deploy.local import cluster as local_cluster
from tests import lanes
from tests.cluster import workspace

_serial = itertools.count()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI") == "true":
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr
        report.outcome = "failed"
        report.longrepr = f"With CI=true every cluster test must run. {reason}"
    return report


@pytest.fixture(scope="module")
def cluster(shared_cluster: lanes.SharedCluster) -> local_cluster.Cluster:
    return shared_cluster.get()


@pytest.fixture
def real_kubelet(cluster: local_cluster.Cluster) -> None:
    if not cluster.real_kubelet:
        pytest.skip("needs the real kubelet; KUBELET=real says why it is not in use")


@pytest.fixture
def space(cluster: local_cluster.Cluster) -> Iterator[workspace.Workspace]:
    with contextlib.closing(workspace.Workspace(cluster, f"test-{next(_serial)}")) as made:
        yield made
