"""Which tests run where and when, so that a run never has more than two real kubelets.

Every cluster test is in a lane, a lane runs in one process, and a process holds one cluster at a time. Only
the first two lanes have a kubelet. A module either takes the `cluster` fixture, which the modules of a lane
share, or starts clusters of its own, for which the shared one is stopped.
"""

import contextlib
import os
from pathlib import Path

import pytest

from deploy.local import cluster as local_cluster
from deploy.local import messages
from deploy.local.sandbox import runner

CLUSTER_TESTS = Path(__file__).parent / "cluster"
# The cluster tests of these modules are left to `make test-long`, as is each test with the marker.
LONG = ("test_attach", "test_mps", "test_probe", "test_shell")
# `make test` has one real kubelet, in the first lane, and the other process runs the tests without a cluster.
# In `make test-all` the first two lanes take about as long as each other.
SECOND_LANE = (
    "test_attach",
    "test_bad_days",
    "test_churn",
    "test_claims",
    "test_force_delete",
    "test_ipv6",
    "test_leftover_pods",
    "test_manifests",
    "test_migration",
    "test_nodes",
    "test_page",
    "test_upkeep",
)
WITHOUT_KUBELET = ("test_gangs", "test_waiting_binds", "test_webhook_rules")
_LANES = dict.fromkeys(SECOND_LANE, "second") | dict.fromkeys(WITHOUT_KUBELET, "third")
_OWN_CLUSTERS = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="leave out the long tests, unless a path, -k or -m selects tests"
    )


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by marker, and before xdist reads the groups.
def pytest_collection_modifyitems(config, items):
    sharing = {item.path for item in items if "shared_cluster" in item.fixturenames}
    for item in items:
        if item.path.is_relative_to(CLUSTER_TESTS):
            item.add_marker(pytest.mark.cluster)
        if item.get_closest_marker("cluster"):
            item.add_marker(pytest.mark.xdist_group(_LANES.get(item.path.stem, "first")))
            if item.path.stem in LONG:
                item.add_marker(pytest.mark.long)
            item.getparent(pytest.Module).stash[_OWN_CLUSTERS] = item.path not in sharing
    items.sort(key=lambda item: _starts_its_own(item.getparent(pytest.Module)))  # The shared one starts once.

    selected = config.args_source == config.ArgsSource.ARGS or config.option.keyword or config.option.markexpr
    if config.option.quick and not selected:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


def _starts_its_own(module):
    return module.stash.get(_OWN_CLUSTERS, False)


@contextlib.contextmanager
def running(options=None):
    """A cluster, or a skipped test where this machine cannot run it."""
    try:
        with local_cluster.running(options) as started:
            yield started
    except messages.Unavailable as error:
        if os.environ.get("KUBELET") == "real":
            raise
        pytest.skip(f"the local cluster cannot run here: {error}")


class SharedCluster:
    def __init__(self):
        self._stack, self._cluster = contextlib.ExitStack(), None

    def get(self):
        self._cluster = self._cluster or self._stack.enter_context(running())
        return self._cluster

    def stop(self):
        self._cluster = None
        self._stack.close()


_shared = SharedCluster()


@pytest.fixture(scope="session")
def shared_cluster():
    yield _shared
    _shared.stop()


@pytest.fixture(scope="module", autouse=True)
def _room_for_a_cluster_of_its_own(request):
    if _starts_its_own(request.node):
        _shared.stop()


@pytest.fixture(scope="session", autouse=True)
def _one_kubelet_in_a_process():
    """Fails the test that would start a second real kubelet."""
    isolated = set()

    class Counted(runner.Runner):
        def __init__(self, **options):
            if options["isolated"] and isolated:
                pytest.fail("this process has a cluster already: move the test to a module without `cluster`")
            super().__init__(**options)
            if self.isolated:
                isolated.add(self)

        def close(self):
            super().close()
            isolated.discard(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "Runner", Counted)
        yield
