import hypothesis
import pytest

from gpuslice.k8s import informer
from tests import fake_api

pytest_plugins = ["tests.lanes"]

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _fake_servers_are_closed():
    yield
    fake_api.close_all()


@pytest.fixture
def watches(monkeypatch):
    """Those that the test starts. They are stopped after it, or they would call a closed server for ever."""
    started, start = [], informer.Watch.start
    monkeypatch.setattr(informer.Watch, "start", lambda watch: started.append(watch) or start(watch))
    yield started
    for watch in started:
        watch.stop()
