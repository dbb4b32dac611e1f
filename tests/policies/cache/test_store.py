import pytest

from gpuslice.api import objects
from policies.cache import store


def config_map(uid, name, strategy="spread"):
    text = f"apiVersion: gpuslice.io/v1\nkind: PlacementPolicy\nname: {name}\nstrategy: {strategy}\n"
    return store.ConfigMap(objects.Metadata(name=uid, uid=uid), {"p.yaml": text})


@pytest.fixture
def reports():
    return []


@pytest.fixture
def mirror(reports):
    return store.Store(lambda _, problem: reports.append(problem))


def in_force(mirror):
    return [(policy.name, policy.strategy) for policy in mirror.current.placements]


def test_a_bad_edit_keeps_the_last_good_policy_and_is_reported_once(mirror, reports):
    mirror.put(config_map("one", "p"))
    mirror.put(config_map("one", "p", "binpak"))
    mirror.put(config_map("two", "q"))
    assert in_force(mirror) == [("p", "spread"), ("q", "spread")]
    assert reports == [
        "ConfigMap one, key p.yaml, line 4: strategy: 'binpak' is not valid; did you mean 'binpack'?"
    ]
    mirror.put(config_map("one", "p", "binpack"))
    assert in_force(mirror)[0] == ("p", "binpack")


def test_a_policy_can_move_to_another_config_map(mirror, reports):
    mirror.put(config_map("old", "p"))
    mirror.put(config_map("new", "p", "binpack"))
    assert "already used in ConfigMap old" in reports[0]
    mirror.remove(config_map("old", "p"))
    assert in_force(mirror) == [("p", "binpack")]


def test_two_config_maps_can_swap_names(mirror):
    for uid, name, strategy in [
        ("a", "x", "spread"),
        ("b", "y", "spread"),
        ("a", "y", "binpack"),
        ("b", "x", "binpack"),
    ]:
        mirror.put(config_map(uid, name, strategy))
    assert in_force(mirror) == [("x", "binpack"), ("y", "binpack")]
