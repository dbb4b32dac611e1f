import pytest

from deploy.local import cluster, demo, messages
from gpuslice.api import records

CARDS = {uuid: records.Card(uuid, "Tesla T4", 16384, True) for uuid in ("GPU-a", "GPU-b")}


def test_a_container_has_a_row_for_each_card_that_it_sees():
    printed = "hello\nNVIDIA_VISIBLE_DEVICES=GPU-b,GPU-a\nGPUSLICE_MEMORY_MIB=4096,300\nGPUSLICE_CORE=25,0\n"
    rows = demo.rows(demo.Container("job", "load", "init"), cluster.parse_variables(printed), CARDS)
    assert demo.table(rows).splitlines() == [
        "job   load (init)   GPU-b   Tesla T4   4Gi of 16Gi     25%",
        "job   load (init)   GPU-a   Tesla T4   300Mi of 16Gi   -",
    ]


def test_a_container_with_the_cards_hidden_shows_none():
    rows = demo.rows(demo.Container("web", "proxy"), {"NVIDIA_VISIBLE_DEVICES": "void"}, CARDS)
    assert rows == [("web", "proxy", "none", "-", "-", "-")]


def test_a_container_that_was_told_nothing_fails_the_demo():
    with pytest.raises(messages.ClusterError, match="container main of pod web holds no share"):
        demo.rows(demo.Container("web", "main"), {}, CARDS)


def test_each_card_is_shown_with_its_device_and_any_other_device_fails_the_demo():
    cards = {uuid: records.Card(uuid, "T4", 1024, True, minor=n) for uuid, n in (("GPU-a", 1), ("GPU-b", 0))}
    printed = "NVIDIA_VISIBLE_DEVICES=void\nGPUSLICE_CARDS=GPU-a\nGPUSLICE_MEMORY_MIB=300\nGPUSLICE_CORE=0\n"
    given = (demo.Container("web", "main"), cluster.parse_variables(printed), cards)
    assert demo.rows(*given, {"/dev/nvidia1"}) == [
        ("web", "main", "GPU-a", "T4", "300Mi of 1Gi", "-", "/dev/nvidia1")
    ]
    for wrong in ((), ("/dev/nvidia0",), ("/dev/nvidia0", "/dev/nvidia1")):
        with pytest.raises(messages.ClusterError, match=r"can open .*, and its cards are \['/dev/nvidia1'\]"):
            demo.rows(*given, wrong)
