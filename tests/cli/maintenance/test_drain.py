"""`gpuslice drain`, over the fake API server."""

import itertools

import click
import pytest

from cli.maintenance import drain
from tests import builders
from tests.builders import GI, ask
from tests.extender.controllers import upkeep


def test_it_stops_when_replacements_keep_coming_to_the_card():
    api, numbers = upkeep.server(builders.node("n", 24 * GI)), itertools.count()

    def replace(_=None):
        upkeep.running(api, upkeep.owned(builders.pod(ask(GI), name=f"web-{next(numbers)}")), "n-0")

    replace()
    api.before = lambda request: request.path.endswith("/eviction") and replace()
    with pytest.raises(click.ClickException, match="the cordon does not hold"):
        list(drain.drain(api.client, "n", [builders.card("n-0")], force=False, seconds=30))
    assert len(set(upkeep.evicted(api))) == 3
