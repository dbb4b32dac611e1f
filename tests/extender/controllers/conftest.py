import pytest

from tests.extender import served


@pytest.fixture(autouse=True)
def _stop_extenders():
    yield
    while served.running:
        served.running.pop().stop()
