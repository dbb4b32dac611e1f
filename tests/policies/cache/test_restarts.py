"""What is known when a watch has only just begun: saved policies, and namespaces not seen yet."""

import threading

import pytest

from gpuslice.api import objects
from policies.api import policy_set, schema
from policies.cache import last_good, namespaces, policy_informer, store
from tests import fake_api
from tests.extender import served
from tests.policies.cache.test_store import config_map, in_force

OLD, NEW = config_map("a", "p").data, config_map("a", "p", "binpack").data


def test_a_restart_keeps_the_last_good_policies_and_the_owner_of_a_name():
    reports = []
    mirror = store.Store(lambda about, _: reports.append(about.metadata.name))
    mirror.restore({"bad": config_map("bad", "q").data, "owner": OLD, "gone": config_map("gone", "r").data})
    mirror.put(config_map("bad", "q", "sprad"))
    mirror.put(config_map("clash", "p", "binpack"))
    mirror.put(config_map("heir", "r", "binpack"))
    mirror.put(config_map("owner", "p"))
    mirror.finish_restoring()
    assert in_force(mirror) == [("p", "spread"), ("q", "spread"), ("r", "binpack")]
    assert reports == list(mirror.problems) == ["bad", "clash"]


def test_the_archive_is_written_only_on_change():
    api = fake_api.Server()
    for good in ({"a": OLD, "b": OLD}, {"a": OLD, "b": OLD}, {"a": NEW}):
        last_good.Archive(api.client, "ns").save(good, ())
    writes = api.sent("create") + api.sent("patch")
    assert (len(writes), last_good.Archive(api.client, "ns").load()) == (2, {"a": NEW})


def test_a_replica_that_missed_a_good_version_does_not_undo_it():
    api = fake_api.Server()
    behind, ahead = last_good.Archive(api.client, "ns"), last_good.Archive(api.client, "ns")
    behind.save({"a": OLD}, ())
    ahead.save({"a": NEW}, {"a"})
    behind.save({"a": OLD}, {"a"})
    assert ahead.load() == {"a": NEW}


@pytest.fixture
def by_label():
    return policy_set.PolicySet(
        [schema.PlacementPolicy(name="p", match=schema.PodMatch(namespace_labels={"x": "y"}))]
    )


def test_a_namespace_that_the_watch_has_not_seen_is_asked_for(by_label):
    api = fake_api.Server()
    api.put("/api/v1/namespaces", {"metadata": {"name": "new", "labels": {"x": "y"}}})
    labels = namespaces.Labels(api.client)
    assert policy_set.PolicySet(by_label.all, {}, labels.look_up).placement_for("new", {}).name == "p"


def test_only_labels_that_a_policy_asks_for_matter(by_label):
    labels = namespaces.Labels(fake_api.Server().client)
    labels.put(objects.Object(objects.Metadata(name="a", labels={"x": "y"})))
    before = labels.that_matter(by_label)
    labels.put(objects.Object(objects.Metadata(name="a", labels={"x": "y", "other": "1"})))
    assert labels.that_matter(by_label) is before
    labels.put(objects.Object(objects.Metadata(name="a", labels={"x": "z"})))
    assert (before, labels.that_matter(by_label)) == ({"a": {"x": "y"}}, {})


def test_a_stopped_informer_ends_its_loops():
    api = fake_api.Server()
    before = set(threading.enumerate())
    policies = policy_informer.follow(api.client, "ns", event_source="test")
    assert policies.synced.wait(30)
    for path in ("*/configmaps", "*/namespaces"):
        api.tell_watches(fake_api.BOOKMARK, path)
    policies.stop()
    api.tell_watches(fake_api.CUT)
    for thread in set(threading.enumerate()) - before:
        if not thread.name.startswith("Thread-"):  # those are the fake server's
            served.until(lambda thread=thread: thread.ident)  # a thread is listed before it has started
            thread.join(30)
            assert not thread.is_alive(), thread.name
