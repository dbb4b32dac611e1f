import hypothesis
import pytest
from hypothesis import strategies as st

from agent.model import allocations
from agent.prepare import capacity_check
from gpuslice.api import names
from tests.agent import helpers

CARDS = [helpers.CARD, helpers.OTHER_CARD]
shares = st.lists(
    st.builds(
        helpers.share,
        st.sampled_from([1, 1024, 2048, 4096, 4097]),
        st.sampled_from([0, 1, 50, 100]),
        st.sampled_from([card.uuid for card in CARDS]),
    ),
    min_size=1,
    max_size=2,
    unique_by=lambda share: share.uuid,
)
shapes = st.fixed_dictionaries({"a": shares}, optional={"init": shares, "side": shares, "b": shares})


def grant(pod, container="main", others=(), entries=None):
    entries = [entry for other in others for entry in helpers.served(other)] if entries is None else entries
    return capacity_check.grant(pod, container, cards=CARDS, pods=[pod, *others], entries=entries)


def peak(shape, uuid, field):
    amount = {
        name: sum(getattr(s, field) for s in shares if s.uuid == uuid) for name, shares in shape.items()
    }
    init = amount.pop("init", 0)
    return max(init, sum(amount.values()))


@hypothesis.settings(max_examples=200, derandomize=True)
@hypothesis.given(st.lists(shapes, max_size=6))
def test_a_pod_is_served_exactly_when_every_card_has_room(arrivals):
    running, booked = [], []
    for number, shape in enumerate(arrivals):
        pod = helpers.pod(f"p{number}", **dict(sorted(shape.items())))
        fits = all(
            sum(peak(other, card.uuid, field) for other in (*booked, shape)) <= limit
            for card in CARDS
            for field, limit in (("memory_mib", card.memory_mib), ("core", 100))
        )
        if fits:
            assert {name: list(grant(pod, name, running).shares) for name in shape} == shape
            running.append(pod)
            booked.append(shape)
        else:
            with pytest.raises(allocations.Refusal, match="the pod needs"):
                grant(pod, pod.gpu_containers[0], running)


def test_only_live_served_pods_take_room():
    pod, first = helpers.pod("new", main=4096), helpers.pod("first", main=4096)
    assert grant(pod, others=[helpers.pod("done", "Succeeded", main=4096)]).shares
    assert grant(pod, others=[first], entries=[]).shares
    assert grant(pod, entries=helpers.served(first)).shares


def test_a_terminating_holder_counts_whatever_its_annotation_now_says():
    first = helpers.pod("first", main=4096)
    entries = helpers.served(first)
    first.metadata.annotations.clear()
    first.metadata.deletion_timestamp = "2030-01-01T00:00:00Z"
    with pytest.raises(
        allocations.Refusal, match=r"other pods \(default/first\) already hold 4Gi and 0% of compute"
    ):
        grant(helpers.pod("new"), others=[first], entries=entries)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (None, "has no placement"),
        ("{", "unreadable"),
        ('{"v":2}', "version 2"),
        ('{"v":1,"containers":{}}', "no share for container 'main'"),
        ('{"v":1,"containers":{"main":[{"uuid":"all","memoryMiB":1}]}}', "card 'all' is not on this node"),
        (
            '{"v":1,"containers":{"main":[{"uuid":"GPU-a","memoryMiB":1},{"uuid":"GPU-a","memoryMiB":1}]}}',
            "one card twice",
        ),
    ],
)
def test_a_bad_placement_is_refused_with_the_fix(text, reason):
    pod = helpers.pod("p")
    pod.metadata.annotations = {names.PLACEMENT: text} if text else {}
    with pytest.raises(allocations.Refusal, match=f"{reason}.*create the pod again"):
        grant(pod)
