import msgspec
import pytest

from agent.controllers import resize_checks
from agent.model import allocations, limiters
from agent.prepare import capacity_check
from gpuslice.api import names, records, usage_reports
from tests import builders
from tests.builders import GI


def placed(gib, name="nb", uuid="a", **fields):
    placement = records.Placement({"main": (records.Share(uuid, gib * GI),)}, **fields)
    return builders.bound(builders.pod(builders.ask(gib * GI), name=name), "n", placement)


def grant_of(pod, gib=8, **fields):
    return allocations.Grant(
        uid=pod.metadata.uid, container="main", shares=(records.Share("a", gib * GI),), **fields
    )


def problem(gib, *, used=4, attached=0, means=(), level="", running=True):
    pod = placed(8, level=level)
    pod.metadata.annotations[names.RESIZE] = records.encode(records.Resize("id", "main", gib * GI))
    container = limiters.GpuContainer(pod, "main", "c", running, grant_of(pod, means=means))
    use = usage_reports.Use("a", "", pod.metadata.uid, "main", (8 + attached) * GI, 0, (used or 0) * GI)
    (check,) = resize_checks.of([pod, placed(1)], [container], [] if used is None else [use])
    assert check.answers == "id"
    return check.problem


@pytest.mark.parametrize(
    ("gib", "options", "words"),
    [
        (4, {}, ""),
        (3, {}, "uses 4Gi of card a, and would have 3Gi"),
        (3, {"attached": 1}, ""),
        (7, {"used": None}, "cannot be measured"),
        (9, {"used": None}, ""),
        (9, {"used": 12}, ""),
        (9, {"means": ("driver",)}, ""),
        (9, {"means": ("driver", "mps")}, "level mps"),
        (7, {"means": ("preload",)}, "level preload"),
        (7, {"level": "mps"}, "level mps"),
        (9, {"running": False}, "not running"),
    ],
)
def test_what_the_node_has_against_a_size(gib, options, words):
    found = problem(gib, **options)
    assert words in found
    assert bool(found) == bool(words)


@pytest.mark.parametrize(
    ("fields", "gib"), [({"resized": True}, 2), ({}, 8), ({"resized": True, "uuid": "b"}, 8)]
)
def test_only_a_resize_on_the_same_card_changes_what_the_kubelet_has_on_record(fields, gib):
    pod = placed(2, **fields)
    assert allocations.resized(grant_of(pod), pod) == msgspec.structs.replace(grant_of(pod, gib))


@pytest.mark.parametrize(("now", "wanted", "fits"), [(2, 22, True), (20, 5, False)])
def test_the_next_pod_is_checked_against_the_new_size(now, wanted, fits):
    old, new = placed(now, resized=True), placed(wanted, "new")
    entries = [allocations.Entry(old.metadata.uid, "main", frozenset(), grant_of(old))]
    try:
        assert capacity_check.grant(new, "main", cards=[builders.card("a")], pods=[old, new], entries=entries)
    except allocations.Refusal:
        assert not fits
    else:
        assert fits
