"""The variables of other tools, worked out from the intent and the chosen cards."""

import pytest

from agent.prepare import dialect_env
from gpuslice.api import records

CARDS = [records.Card("GPU-a", "T4", 15360, True), records.Card("GPU-b", "A10", 23028, True)]
SHARES = [records.Share("GPU-b", 11514, 30), records.Share("GPU-a", 512, 0)]


def worked_out(*variables):
    intent = records.Intent({"app": (records.Ask(memory_mib=1),)}, variables={"app": variables})
    return dialect_env.variables(records.encode(intent), "app", SHARES, CARDS)


def test_each_fact():
    assert worked_out(
        records.Variable("LIMIT", "memory", text="m", each_card=True),
        records.Variable("CORE", "core"),
        records.Variable("SIZE", "cardMemory", unit_mib=1024),
        records.Variable("INDEX", "cardIndex"),
        records.Variable("PORTION", "portion"),
        records.Variable("FIXED", text="7"),
        records.Variable("LATER", "a fact of a later release"),
    ) == {
        "LIMIT_0": "11514m",
        "LIMIT_1": "512m",
        "CORE": "30",
        "SIZE": "22",
        "INDEX": "1",
        "PORTION": "0.50",
        "FIXED": "7",
    }


def test_the_index_is_the_drivers_even_with_cards_left_out_before_it():
    wanted = {"app": (records.Variable("INDEX", "cardIndex"),)}
    intent = records.encode(records.Intent({"app": (records.Ask(memory_mib=1),)}, variables=wanted))
    assert dialect_env.variables(intent, "app", SHARES, CARDS, {"GPU-b": 3}) == {"INDEX": "3"}


@pytest.mark.parametrize("name", ["NVIDIA_VISIBLE_DEVICES", "GPUSLICE_CORE", "LD_PRELOAD", "A=B", ""])
def test_names_that_are_never_set(name):
    assert worked_out(records.Variable(name, text="all")) == {}


@pytest.mark.parametrize("intent", ["", "{", '{"v":9}'])
def test_an_unreadable_intent_gives_none(intent):
    assert dialect_env.variables(intent, "app", SHARES, CARDS) == {}
