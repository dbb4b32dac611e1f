"""What the walk of the cgroups does with a group that it cannot read."""

import errno
import os

import pytest

from agent.cgroup import cgroup_tree


def test_an_unreadable_group_fails_attaching_but_only_hides_itself_from_the_limits(tmp_path, monkeypatch):
    def refuse(_):
        raise OSError(errno.EACCES, "Permission denied")

    (tmp_path / "kubepods").mkdir()
    assert cgroup_tree.Tree(tmp_path).top() == tmp_path / "kubepods"
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refuse)
        assert cgroup_tree.Tree(tmp_path).top() is None
        with pytest.raises(PermissionError):
            cgroup_tree.pids(tmp_path)
        with pytest.raises(PermissionError):
            cgroup_tree.locate(tmp_path, "a" * 64, "uid")


def test_a_group_that_was_removed_has_no_processes(tmp_path):
    assert cgroup_tree.pids(tmp_path / "removed") == set()
