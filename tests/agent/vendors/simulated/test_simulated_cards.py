"""The file that describes simulated cards."""

import pytest

from agent.model import cards
from agent.vendors.simulated import simulated_cards
from gpuslice.api import records
from gpuslice.text import yaml_reader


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
        ("- a", "line 1: found a list; write `key: value` lines"),
        ("card: []", "did you mean 'cards'"),
        ("cards: 3", "cards: found '3'; write a list"),
        ("cards:\n- model: T4", "line 2: cards: 'memory' is missing"),
        ("cards:\n- model: T4\n  memory: 4096", "line 3: .*did you mean 4096Mi"),
        ("cards: [{model: T4, memory: 16GB}]", "'16GB' is not a quantity"),
        ("cards: [{model: T4, memory: -1Gi}]", "not between"),
        ("cards: [{model: , memory: 1Gi}]", "'model' is missing"),
        ("cards: [{model: '', memory: 1Gi}]", "cards.model: the value is empty"),
        ("cards: [{model: T4, memory: 1Gi, numa: -1}]", "cards.numa: -1 is too small"),
        ("cards: [{model: T4, memory: 1Gi, minor: x}]", "cards.minor: 'x' is not a whole number"),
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
    with pytest.raises(cards.CardsError, match=r"none\.yaml: cannot read it: No such file.*--cards"):
        simulated_cards.File(tmp_path / "none.yaml", "node").read()


def test_a_simulated_card_may_name_its_device_but_not_another_cards():
    text = "cards:\n- {model: A, memory: 1Gi, minor: 4}\n- {model: A, memory: 1Gi%s}"
    assert [card.minor for card in simulated_cards.parse(text % "", "f", "n")] == [4, None]
    with pytest.raises(yaml_reader.DocumentError, match="line 3: two cards have the minor 4"):
        simulated_cards.parse(text % ", minor: 4", "f", "n")


@pytest.mark.parametrize(
    ("fields", "name", "value"),
    [
        ("memory: 16G", "memory_mib", 15258),
        ("memory: 2147483648", "memory_mib", 2048),
        ("memory: 1Gi, healthy: no", "healthy", False),
        ("memory: 1Gi, healthy: On", "healthy", True),
        ("memory: 1Gi, numa: 010", "numa", 10),
        ("memory: 1Gi, nvlink: '2'", "nvlink", 2),
    ],
)
def test_other_spellings_are_read(fields, name, value):
    (card,) = simulated_cards.parse(f"cards: [{{model: 4090, {fields}}}]", "f", "node")
    assert (card.model, getattr(card, name)) == ("4090", value)
