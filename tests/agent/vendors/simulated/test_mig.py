import pytest

from agent.vendors.simulated import simulated_cards
from gpuslice.text import yaml_reader


def parse(profiles, more=""):
    return simulated_cards.parse(f"cards: [{{model: A100, memory: 80Gi, mig: [{profiles}]{more}}}]", "f", "n")


def test_each_profile_is_a_card_with_the_health_of_its_parent():
    found = parse("3g.40gb, 2G.20GB, 1g.10gb, 1g.10gb", ", healthy: false")
    assert [(card.model, card.memory_mib, card.mig.slices) for card in found[:2]] == [
        ("A100 MIG 3g.40gb", 40960, 3),
        ("A100 MIG 2g.20gb", 20480, 2),
    ]
    assert (len({card.uuid for card in found}), {card.healthy for card in found}) == (4, {False})
    assert parse("1g.10gb")[0].uuid not in {card.uuid for card in found}


@pytest.mark.parametrize(
    ("profiles", "problem"),
    [("40gb", "'40gb' is not a profile"), ("4g.40gb, 4g.40gb", "does not fit"), ("1g.90gb", "7g and 80Gi")],
)
def test_a_bad_profile_is_named(profiles, problem):
    with pytest.raises(yaml_reader.DocumentError, match=problem):
        parse(profiles)
