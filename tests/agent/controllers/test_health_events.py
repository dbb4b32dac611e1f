"""The Event that a pod gets when its card fails."""

import msgspec
import pytest

from agent.controllers import health_events
from tests import fake_api
from tests.agent import helpers

BROKEN = msgspec.structs.replace(helpers.CARD, healthy=False, problem="Xid 79")


class Node:
    def __init__(self):
        self.api = fake_api.Server()
        pods = [
            helpers.pod("on-it", a=1, b=1),
            helpers.pod("beside", main=[helpers.share(1, uuid=helpers.OTHER_CARD.uuid)]),
            helpers.pod("done", "Succeeded"),
            helpers.pod("plain", main=None),
        ]
        self._controller = health_events.HealthEvents(self.api.client, lambda: self._cards, lambda: pods)

    @property
    def events(self):
        stored = self.api.items("/api/v1/events")
        return [(event["involvedObject"]["name"], event["reason"], event["message"]) for event in stored]

    def has(self, *cards):
        self._cards = [*cards, helpers.OTHER_CARD]
        self._controller.step()
        return len(self.events)


@pytest.mark.parametrize(("cards", "words"), [([BROKEN], "is unhealthy: Xid 79"), ([], "is gone")])
def test_only_the_live_pods_of_the_card_are_told(cards, words):
    node = Node()
    node.has(*cards)
    ((name, reason, message),) = node.events
    assert (name, reason) == ("on-it", "CardUnhealthy")
    assert "GPU-a" in message
    assert words in message


def test_each_failure_is_told_once():
    node = Node()
    assert [node.has(card) for card in (helpers.CARD, BROKEN, BROKEN, helpers.CARD, BROKEN)] == [
        0,
        1,
        1,
        1,
        2,
    ]


def test_an_event_that_was_not_stored_is_sent_again():
    node = Node()
    node.api.fail(fake_api.CUT)
    assert node.has(BROKEN) == 0
    node.api.recover()
    assert node.has(BROKEN) == 1
