"""The inventory annotation follows the cards."""

import pytest

from agent.controllers import inventory
from agent.vendors.simulated import simulated_cards
from gpuslice.api import names, objects, records
from tests import fake_api

ONE = "cards: [{model: NVIDIA A10, memory: 24Gi}]"


def written(api):
    return [request.body["metadata"]["annotations"][names.INVENTORY] for request in api.sent("patch")]


def node(text=None):
    return objects.Node(objects.Metadata("node", annotations={names.INVENTORY: text} if text else {}))


@pytest.fixture
def published(tmp_path):
    path, api = tmp_path / "cards.yaml", fake_api.Server()
    api.put("/api/v1/nodes", node())
    path.write_text(ONE)
    publisher = inventory.Publisher(api.client, "node", simulated_cards.File(path, "node"))
    assert "check --node" in publisher.not_ready()
    publisher.put(node())
    publisher.publish()
    return path, api, publisher


def test_the_inventory_is_written_once_and_again_when_the_node_loses_it(published):
    _, api, publisher = published
    publisher.publish()
    publisher.put(node(written(api)[0]))
    publisher.publish()
    assert (len(written(api)), publisher.not_ready()) == (1, None)
    publisher.put(node())
    publisher.publish()
    assert written(api) == [written(api)[0]] * 2


def test_a_bad_edit_keeps_the_cards_and_a_good_one_is_published(published, caplog):
    path, api, publisher = published
    for text in ("cards: [", "cards: [", "cards: []"):
        path.write_text(text)
        publisher.read()
        publisher.publish()
    assert [len(records.decode(records.Inventory, text).cards) for text in written(api)] == [1, 0]
    assert caplog.text.count("keeping the last good cards") == 1


def test_a_failed_write_is_reported_and_tried_again(published):
    _, api, publisher = published
    api.fail(403, message="forbidden")
    publisher.put(node())
    publisher.publish()
    assert "forbidden" in publisher.not_ready()
    api.recover()
    publisher.publish()
    assert len(written(api)) == 3  # the first, the refused one, and its repeat
