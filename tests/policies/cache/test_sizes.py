import pytest

from gpuslice.api import objects
from gpuslice.text import yaml_reader
from policies.cache import last_good, store
from tests import fake_api


def config_map(name, kib):
    text = f"apiVersion: gpuslice.io/v1\nkind: PlacementPolicy\nname: {name}\n# {'x' * kib * 1024}"
    return store.ConfigMap(objects.Metadata(name), {"policy.yaml": text})


def stored(*config_maps):
    found = store.Store(lambda *_: None)
    for item in config_maps:
        found.put(item)
    return found


def test_an_oversized_config_map_is_refused_before_it_is_parsed(monkeypatch):
    monkeypatch.setattr(yaml_reader, "compose", None)
    with pytest.raises(
        yaml_reader.DocumentError, match="big: it has 900 KiB, and the limit is 256 KiB; split"
    ):
        stored().check(config_map("big", 900))


def test_all_policies_together_have_a_limit():
    three = stored(*(config_map(name, 250) for name in "abc"))
    three.check(config_map("a", 255))
    with pytest.raises(yaml_reader.DocumentError, match="have 800 KiB, and the limit is 768 KiB"):
        three.check(config_map("d", 50))


def test_a_larger_one_that_is_stored_stays_in_force_and_can_be_edited():
    found = stored(config_map("big", 900))
    found.check(config_map("big", 899))
    assert [policy.name for policy in found.current.all] == ["big"]


def test_huge_config_maps_do_not_cost_a_small_one_its_last_good_copy():
    api = fake_api.Server()
    archive = last_good.Archive(api.client, "ns")
    archive.save(stored(config_map("a", 600), config_map("b", 601), config_map("cap", 0)).good_data, ())
    assert (set(archive.load()), archive.left_out) == ({"a", "cap"}, {"b"})
