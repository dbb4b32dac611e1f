"""A new checkpoint is noticed by its content."""

import json
import os

from agent.controllers import other_plugins
from agent.model import cards
from agent.node import kubelet
from tests import builders


def test_another_plugin_is_seen_although_inode_time_and_size_repeat(tmp_path):
    paths = kubelet.Paths(tmp_path)
    paths.plugins.mkdir()
    reading = cards.Reading((builders.card("GPU-a"), builders.card("GPU-b")))
    others = other_plugins.OtherPlugins(paths, tmp_path / "rivals.json", lambda: None, set)

    def offered_once_it_serves(uuid):
        paths.checkpoint.write_text(json.dumps({"Data": {"RegisteredDevices": {"nvidia.com/gpu": [uuid]}}}))
        os.utime(paths.checkpoint, ns=(0, 0))
        return [card.uuid for card in others.withhold(reading).offered]

    assert offered_once_it_serves("GPU-a") == ["GPU-b"]
    assert offered_once_it_serves("GPU-b") == ["GPU-a"]
