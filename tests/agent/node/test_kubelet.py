"""The kubelet's checkpoint, which is decoded only when it has changed."""

import json
import os

import pytest

from agent.node import kubelet
from gpuslice.api import names


def save(paths, uid):
    """Every version has the same inode, size and time."""
    entry = {
        "PodUID": uid,
        "ContainerName": "c",
        "ResourceName": names.SLOT,
        "DeviceIDs": {},
        "AllocResp": "",
    }
    paths.checkpoint.write_text(json.dumps({"Data": {"PodDeviceEntries": [entry]}}))
    os.utime(paths.checkpoint, (1, 1))


def test_entries_follow_the_content_of_the_checkpoint(tmp_path):
    paths = kubelet.Paths(tmp_path)
    paths.plugins.mkdir()
    asked = kubelet.Kubelet(paths)
    save(paths, "a")
    first = asked.entries().pop()
    assert asked.entries()[0] is first
    save(paths, "b")
    assert [entry.uid for entry in asked.entries()] == ["b"]
    paths.checkpoint.write_text("")
    for _ in range(2):
        with pytest.raises(kubelet.KubeletError):
            asked.entries()
    paths.checkpoint.unlink()
    assert asked.entries() == []


def test_a_caller_cannot_change_what_the_next_one_reads(tmp_path):
    paths = kubelet.Paths(tmp_path)
    paths.plugins.mkdir()
    save(paths, "a")
    kubelet.checkpoint(paths).entries.clear()
    assert len(kubelet.checkpoint(paths).entries) == 1
