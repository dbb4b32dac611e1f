"""One local cluster for each test process. With CI=true, a cluster test that is skipped fails."""

import contextlib
import itertools
import os
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from deploy.local import cluster as local_cluster
from deploy.local import messages
from tests.cluster import workspace

HERE = Path(__file__).parent
# These tests mostly wait, so `make test` runs them in two lanes, each lane on a cluster of its own.
_SECOND_LANE = (
    "test_churn",
    "test_soak",
    "test_leftover_pods",
    "test_webhook_rules",
    "test_enforcement",
    "test_monitoring",
    "test_page",
    "test_why",
)
_serial = itertools.count()


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by marker.
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if item.path.is_relative_to(HERE):
            item.add_marker(pytest.mark.cluster)
            item.add_marker(pytest.mark.xdist_group("second" if item.path.stem in _SECOND_LANE else "first"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI") == "true":
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr
        report.outcome = "failed"
        report.longrepr = f"With CI=true every cluster test must run. {reason}"
    return report


@pytest.fixture(scope="session")
def cluster() -> Iterator[local_cluster.Cluster]:
    try:
        with local_cluster.running() as running:
            yield running
    except messages.Unavailable as error:
        if os.environ.get("KUBELET") == "real":
            raise
        pytest.skip(f"the local cluster cannot run here: {error}")


@pytest.fixture
def real_kubelet(cluster: local_cluster.Cluster) -> None:
    if not cluster.real_kubelet:
        pytest.skip("needs the real kubelet; KUBELET=real says why it is not in use")


@pytest.fixture
def space(cluster: local_cluster.Cluster) -> Iterator[workspace.Workspace]:
    with contextlib.closing(workspace.Workspace(cluster, f"test-{next(_serial)}")) as made:
        yield made
