import concurrent.futures
import hashlib
import io
import json
import platform
import shutil
import tarfile
from pathlib import Path

import pytest

from deploy.local import messages
from deploy.local.artifacts import cache, images, tools


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_fetches_at_once_build_an_entry_only_once(tmp_path):
    built = []
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        entries = set(pool.map(lambda _: cache.entry("tool", built.append), range(8)))
    assert built == list(entries) == [tmp_path / "gpuslice/tool"]


def test_an_interrupted_fetch_is_done_again_from_nothing():
    def interrupted(directory):
        (directory / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.entry("tool", interrupted)
    entry = cache.entry("tool", lambda directory: (directory / "whole").touch())
    assert (entry / "whole").exists()
    assert not (entry / "half").exists()


@pytest.mark.parametrize("version", ["latest", "1", "1.34.*", "../1.34"])
def test_a_bad_version_is_refused_before_any_fetch(version):
    with pytest.raises(messages.ClusterError, match=r"KUBERNETES_VERSION is .* such as 1\.34"):
        tools.kubernetes(version)


def test_without_apt_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(messages.Unavailable, match="needs containerd: install it"):
        tools.runtime()


def test_a_script_or_a_linked_program_cannot_be_the_images_busybox():
    assert not tools.is_static(Path(__file__))
    assert not tools.is_static(Path(shutil.which("setpriv")))


def test_the_image_has_busybox_its_applets_and_a_matching_digest(tmp_path):
    program = b"#!/bin/sh\necho sh busybox\n"
    busybox = tmp_path / "busybox"
    busybox.write_bytes(program)
    busybox.chmod(0o755)
    images.write_box(tmp_path / "image.tar", busybox, images.NAME)
    with tarfile.open(tmp_path / "image.tar") as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive}
    (manifest,) = json.loads(files["manifest.json"])
    layer = files[manifest["Layers"][0]]
    assert manifest["RepoTags"] == ["docker.io/local/box:1"]
    assert json.loads(files[manifest["Config"]])["rootfs"]["diff_ids"] == [
        f"sha256:{hashlib.sha256(layer).hexdigest()}"
    ]
    with tarfile.open(fileobj=io.BytesIO(layer)) as root:
        assert root.extractfile("bin/sh").read() == program


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("containerd github.com/containerd/containerd 1.6.20~ds1 1.6.20~ds1-1+deb12u1", False),
        ("containerd github.com/containerd/containerd 1.7.24~ds1 1.7.24~ds1-6", True),
        ("containerd github.com/containerd/containerd/v2 v2.1.4 75cb2b7", True),
        ("", False),
    ],
)
def test_only_a_containerd_that_applies_cdi_will_do(tmp_path, printed, expected):
    program = tmp_path / "containerd"
    program.write_text(f"#!/bin/sh\necho '{printed}'\n")
    program.chmod(0o755)
    assert tools.applies_cdi(program) is expected


def test_another_suite_comes_from_the_mirror_of_the_systems_own(tmp_path, monkeypatch):
    known = "stable file:/vendor/\\nbookworm-security file:/security/\\nbookworm file:/mirror/"
    for name, script in (("apt-get", f"printf '{known}'"), ("dpkg", "")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"VERSION_CODENAME": "bookworm"})
    tree = tools.debian_package("some", suite="trixie", component="non-free")
    assert (tree / "sources.list").read_text() == "deb file:/mirror/ trixie non-free\n"

    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"VERSION_CODENAME": "forky"})
    with pytest.raises(messages.ClusterError, match="no source for this system's release, 'forky'"):
        tools.debian_package("other", suite="trixie")
