"""The cards file, and the inventory that follows it."""

import pytest

from agent.controllers import inventory
from agent.model import cards
from agent.vendors.simulated import simulated_cards
from gpuslice.api import names, objects, records
from gpuslice.text import yaml_reader
from tests import fake_api

ONE = "cards: [{model: NVIDIA A10, memory: 24Gi}]"


def test_cards_are_read_with_their_defaults():
    text = "cards:\n- &a {model: NVIDIA A10, memory: 24Gi}\n- {<<: *a, uuid: GPU-x, healthy: false}"
    first, second = simulated_cards.parse(text, "f", "node")
    assert (first.model, first.memory_mib, first.healthy) == ("NVIDIA A10", 24576, True)
    assert second == records.Card(
        "GPU-x", "NVIDIA A10", 24576, False, problem="the cards file says healthy: false"
    )


def test_uuids_are_stable_and_differ_by_node_and_position():
    def uuids(node, memory):
        text = f"cards: [&a {{model: T4, memory: {memory}}}, *a]"
        return [card.uuid for card in simulated_cards.parse(text, "f", node)]

    assert uuids("a", "1Gi") == uuids("a", "2Gi")
    assert len({*uuids("a", "1Gi"), *uuids("b", "1Gi")}) == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "0 documents"),
        ("- a", "line 1: expected keys and values"),
        ("card: []", "did you mean 'cards'"),
        ("cards: 3", "must be a list"),
        ("cards:\n- model: T4", "line 2: memory is missing"),
        ("cards:\n- model: T4\n  memory: 4096", "line 3: .*did you mean 4096Mi"),
        ("cards: [{model: T4, memory: 16GB}]", "'16GB' is not a quantity"),
        ("cards: [{model: T4, memory: -1Gi}]", "not between"),
        ("cards: [{model: , memory: 1Gi}]", "model needs one plain value"),
        ("cards: [{model: T4, memory: 1Gi, healthy: maybe}]", "write true or false"),
        ("cards: [{model: T4, memory: 1Gi, uuid: all}]", "cannot name a card"),
        ("cards: [{model: T4, memory: 1Gi, uuid: 'a,b'}]", "cannot name a card"),
        ("cards: [&a {model: T4, memory: 1Gi, uuid: x}, *a]", "two cards have the uuid 'x'"),
        ("cards: [&a {model: T4, memory: 1Gi}" + ", *a" * 64 + "]", "65 cards are too many"),
    ],
)
def test_a_fault_is_named(text, message):
    with pytest.raises(yaml_reader.DocumentError, match=f"^cards.yaml.*{message}"):
        simulated_cards.parse(text, "cards.yaml", "node")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(cards.CardsError, match=r"none\.yaml: No such file.*--cards"):
        simulated_cards.File(tmp_path / "none.yaml", "node").read()


def written(api):
    return [each.body["metadata"]["annotations"][names.INVENTORY] for each in api.sent("patch")]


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


def test_a_simulated_card_may_name_its_device_but_not_another_cards():
    text = "cards:\n- {model: A, memory: 1Gi, minor: 4}\n- {model: A, memory: 1Gi%s}"
    assert [card.minor for card in simulated_cards.parse(text % "", "f", "n")] == [4, None]
    with pytest.raises(yaml_reader.DocumentError, match="line 3: two cards have the minor 4"):
        simulated_cards.parse(text % ", minor: 4", "f", "n")
