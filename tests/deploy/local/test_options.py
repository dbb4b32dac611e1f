import os

import pytest

from deploy.local import cluster, messages, preflight
from deploy.local.components import as_processes
from deploy.local.gpu_node import card_files
from gpuslice.api import records

A10 = {"model": "NVIDIA A10", "memory": "24Gi"}


def inventory(*cards):
    return records.Inventory(tuple(records.Card(uuid, "NVIDIA A10", mib, True) for uuid, mib in cards))


def test_options_come_from_the_environment_unless_given(tmp_path, monkeypatch):
    (tmp_path / "cards.yaml").write_text(card_files.dump([A10]))
    monkeypatch.setenv("CARDS", str(tmp_path / "cards.yaml"))
    monkeypatch.setenv("KUBERNETES_VERSION", "1.33")
    monkeypatch.setenv("KUBELET", "real")
    options = cluster.Options(kubelet="standin")
    assert (options.version, options.cards, options.kubelet) == ("1.33", [A10], "standin")


@pytest.mark.parametrize(
    ("content", "problem"),
    [("cards: [", "cannot be read"), ("- a", "no list of cards"), ("cards: [{model: A}]", "card 1 is")],
)
def test_a_bad_cards_file_is_refused_by_name(tmp_path, content, problem):
    (tmp_path / "bad.yaml").write_text(content)
    with pytest.raises(messages.ClusterError, match=f"bad.yaml.*{problem}"):
        card_files.load(tmp_path / "bad.yaml")


@pytest.mark.parametrize(
    ("cards", "published", "expected"),
    [
        ([A10], inventory(("a", 24576)), True),
        ([A10], inventory(("a", 4096)), False),
        ([A10], inventory(("a", 24576), ("b", 24576)), False),
        ([A10, A10], inventory(("a", 24576)), False),
        ([{**A10, "uuid": "b"}], inventory(("a", 24576)), False),
        ([A10, {**A10, "uuid": "a"}], inventory(("a", 24576), ("b", 24576)), True),
    ],
)
def test_cards_count_as_published_only_when_the_inventory_matches(cards, published, expected):
    assert card_files.are_published(cards, published) is expected


def test_without_root_the_stand_in_is_used_and_announced(monkeypatch, capsys):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert not preflight.use_real_kubelet("auto")
    assert "stand-in kubelet" in capsys.readouterr().err


def test_without_root_insisting_on_the_real_kubelet_fails_with_the_reason(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(messages.Unavailable, match="needs root"):
        preflight.use_real_kubelet("real")


def test_an_unknown_kubelet_is_refused_with_the_choices():
    with pytest.raises(messages.ClusterError, match="'fake': use one of auto, real, standin"):
        preflight.use_real_kubelet("fake")


def test_root_in_an_ordinary_container_lacks_capabilities():
    assert preflight.missing_capabilities("CapEff:\t00000000a80425fb\n") == ["CAP_NET_ADMIN", "CAP_SYS_ADMIN"]
    assert preflight.missing_capabilities("CapEff:\t000001ffffffffff\n") == []


def test_a_webhook_is_called_by_url_with_its_path_kept():
    given = {"webhooks": [{"name": "a", "clientConfig": {"service": {"name": "s", "path": "/mutate"}}}]}
    assert as_processes.call_by_url(given, "127.0.0.1:1", b"pem") == {
        "webhooks": [{"name": "a", "clientConfig": {"url": "https://127.0.0.1:1/mutate", "caBundle": "cGVt"}}]
    }
