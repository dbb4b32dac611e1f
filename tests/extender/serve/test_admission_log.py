"""The extender logs each admitted pod under its UID, which the webhook cannot know."""

import logging

from gpuslice.api import names
from tests import fake_api
from tests.builders import GI, ask, pod
from tests.extender import served


def admitted(name, scheduler=names.SCHEDULER):
    built = pod(ask(GI), name=name)
    built.spec.scheduler_name = scheduler
    return built


def test_a_new_pod_is_logged_once_and_no_list_repeats_the_others(caplog):
    def logged():
        return [record for record in caplog.records if record.getMessage().startswith("admitted with")]

    caplog.set_level(logging.INFO)
    api, new = fake_api.Server(), admitted("new")
    api.put(served.POLICIES, served.policy_map("strategy: binpack"))
    api.put(served.PODS, admitted("earlier"))
    served.Served(api)
    api.put(served.PODS, admitted("foreign", "default-scheduler"), new, new)
    served.until(logged)
    served.until(lambda: len(api.sent("watch", served.PODS)) >= 2)
    api.watching = False
    api.put(served.PODS, admitted("unwatched"))  # only the next list brings it, and after all the others
    api.tell_watches(410, served.PODS)
    served.until(lambda: logged()[-1].pod == "default/unwatched")
    assert [record.pod for record in logged()] == ["default/new", "default/unwatched"]
    assert logged()[0].uid == new.metadata.uid
    intent = new.metadata.annotations[names.INTENT]
    assert logged()[0].getMessage() == f"admitted with {intent} under policy 'policy'"
