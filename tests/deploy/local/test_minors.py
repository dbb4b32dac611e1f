import pytest

from deploy.local import messages
from deploy.local.gpu_node import card_files, devices, minors, provision


def cards(*uuids):
    return [{"model": "NVIDIA A10", "memory": "1Gi", "uuid": f"GPU-{uuid}"} for uuid in uuids]


def numbers(given):
    return [card.get("minor") for card in given]


def test_no_card_has_its_index_as_its_minor():
    assert numbers(minors.Minors().give(card_files.DEFAULT)) == [1, 0, 3, 2]


def test_a_card_keeps_its_minor_when_it_moves_and_when_it_returns():
    node = minors.Minors()
    a, b = numbers(node.give(cards("a", "b")))
    c, moved = numbers(node.give(cards("c", "a")))
    assert (moved, c in (a, b)) == (a, False)
    assert numbers(node.give(cards("b", "c", "a"))) == [b, c, a]


def test_a_stated_minor_wins_and_must_have_a_device_node():
    node = minors.Minors()
    (taken,) = numbers(node.give(cards("a")))
    a, b = cards("a", "b")
    moved, stated = numbers(node.give([a, b | {"minor": taken}]))
    assert stated == taken != moved
    with pytest.raises(messages.ClusterError, match="minor above 43: lower it"):
        node.give([a | {"minor": 44}])


def test_minors_of_cards_that_left_are_used_last_and_further_cards_get_none():
    node = minors.Minors()
    node.give(cards("a", "b"))
    *served, last = numbers(node.give(cards(*range(len(devices.MINORS) + 1))))
    assert (sorted(served), served[-2:], last) == (list(devices.MINORS), [0, 1], None)


def test_without_virtual_consoles_cards_get_no_minor_and_no_kind_of_node_is_possible(monkeypatch, capsys):
    monkeypatch.setattr(devices, "are_available", lambda: False)
    assert numbers(provision.Provisioner(None).set_cards(cards("a"))) == [None]
    assert "containers will get only variables" in capsys.readouterr().err
    with pytest.raises(messages.Unavailable, match=r"NODE=gke, but .* no virtual consoles"):
        provision.Provisioner(None, "gke")
