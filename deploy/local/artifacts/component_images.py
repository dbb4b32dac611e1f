"""Builds the images that the chart needs with no Docker and no registry: gpuslice from its wheel, on a
copy of this Python, and kube-scheduler from the cluster's own binary."""

import compileall
import functools
import hashlib
import importlib.metadata
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

from packaging import requirements

from deploy.local import layout, messages
from deploy.local.artifacts import cache, images

GPUSLICE = "local/gpuslice"
SCHEDULER = "local/kube-scheduler"
PACKAGES = ("agent", "certs", "cli", "extender", "gpuslice", "policies", "webhook")
_BUILD_FILES = ("setup.cfg", "pyproject.toml", "README.md")
_PYTHON = "usr/local/bin/python3"
_LIBRARIES = "usr/local/lib"
_SITE = "opt/gpuslice"
_NOT_NEEDED = shutil.ignore_patterns(
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "idlelib",
    "tkinter",
    "ensurepip",
    "lib2to3",
    "config-*",
    "__pycache__",
)
_ENVIRONMENT = (
    "PATH=/usr/local/bin",
    "PYTHONHOME=/usr/local",
    f"PYTHONPATH=/{_SITE}",
    f"LD_LIBRARY_PATH=/{_LIBRARIES}",
    "PYTHONUNBUFFERED=1",
)


def write_gpuslice(target: Path, tag: str) -> None:
    sources = sorted(
        path for name in PACKAGES for path in (layout.CHECKOUT / name).rglob("*.*") if path.suffix != ".pyc"
    )
    files = [*sources, *(layout.CHECKOUT / name for name in _BUILD_FILES)]
    wheel = _layer("wheel", [sys.version, *(f"{path}{path.read_text()}" for path in files)], _wheel)
    config = {
        "Env": _ENVIRONMENT,
        "Entrypoint": ["python3", f"/{_SITE}/gpuslice-command"],
        "User": "65532:65532",
    }
    images.write(target, f"{GPUSLICE}:{tag}", [_python_layer(), wheel], config)


def write_scheduler(target: Path, program: Path, tag: str) -> None:
    layer = _layer(
        "scheduler", [str(program), tag], lambda root: _copy(program, root / "usr/local/bin/kube-scheduler")
    )
    # On the Python layer, which has the system's loader.
    images.write(target, f"{SCHEDULER}:{tag}", [_python_layer(), layer], {"Env": _ENVIRONMENT})


@functools.cache
def _python_layer() -> images.Layer:
    needed = _dependencies("gpuslice")
    versions = sorted(f"{each.name} {each.version}" for each in needed)
    return _layer("python", [sys.version, *versions], lambda root: _base(root, needed))


def _layer(name: str, inputs: Iterable[str], fill: Callable[[Path], None]) -> images.Layer:
    def build(directory: Path) -> None:
        messages.say(f"building the image layer {name}")
        with tempfile.TemporaryDirectory() as root, tarfile.open(directory / "layer.tar", "w") as tar:
            fill(Path(root))
            for top in Path(root).iterdir():
                tar.add(top, top.name, filter=_readable)
        with (directory / "layer.tar").open("rb") as file:
            (directory / "digest").write_text(hashlib.file_digest(file, "sha256").hexdigest())

    key = hashlib.sha256("\0".join([Path(__file__).read_text(), *inputs]).encode()).hexdigest()[:12]
    directory = cache.entry(f"layer-{name}-{key}", build)
    return images.Layer(directory / "layer.tar", (directory / "digest").read_text())


def _readable(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.mode = 0o755
    member.mtime = int(member.mtime)  # as compiled files record it, and without an extended header for each
    return member


def _dependencies(name: str) -> list[importlib.metadata.Distribution]:
    found: dict[str, importlib.metadata.Distribution] = {}
    pending = [importlib.metadata.distribution(name)]
    while pending:
        for needed in map(requirements.Requirement, pending.pop().requires or ()):
            if not needed.marker or needed.marker.evaluate({"extra": ""}):
                distribution = importlib.metadata.distribution(needed.name)
                pending += [] if distribution.name in found else [distribution]
                found[distribution.name] = distribution
    return list(found.values())


def _base(root: Path, distributions: list[importlib.metadata.Distribution]) -> None:
    standard = Path(sysconfig.get_path("stdlib"))
    shutil.copytree(
        standard, root / _LIBRARIES / standard.name, ignore=_NOT_NEEDED, ignore_dangling_symlinks=True
    )
    _copy(Path(sys.executable), root / _PYTHON)
    for distribution in distributions:
        for file in distribution.files or ():
            if not {"..", "tests", "__pycache__"}.intersection(file.parts):
                _copy(Path(str(file.locate())), root / _SITE / file)
    _copy_libraries([Path(sys.executable), *root.rglob("*.so")], root)
    (root / "tmp").mkdir()
    # The file system is read-only, so what is not compiled here is compiled again at every start.
    compileall.compile_dir(root, quiet=2, workers=0, stripdir=str(root), prependdir="/")


def _wheel(root: Path) -> None:
    with tempfile.TemporaryDirectory() as work:
        source = Path(work, "source")  # a copy, since setuptools leaves files in what it builds
        for name in PACKAGES:
            shutil.copytree(layout.CHECKOUT / name, source / name, ignore=_NOT_NEEDED)
        for name in _BUILD_FILES:
            _copy(layout.CHECKOUT / name, source / name)
        script = "import sys; from setuptools import build_meta; build_meta.build_wheel(sys.argv[1])"
        result = subprocess.run(
            [sys.executable, "-c", script, work], cwd=source, capture_output=True, text=True
        )
        if result.returncode != 0:
            raise messages.ClusterError(f"cannot build the wheel:\n{result.stderr.strip()}")
        with zipfile.ZipFile(next(Path(work).glob("*.whl"))) as wheel:
            wheel.extractall(root / _SITE)
    (root / _SITE / "gpuslice-command").write_text(
        "from cli import main\n\nmain.main(prog_name='gpuslice')\n"
    )
    compileall.compile_dir(root, quiet=2, stripdir=str(root), prependdir="/")


def _copy_libraries(programs: list[Path], root: Path) -> None:
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    for name, path in set(re.findall(r"^\s+(?:(\S+) => )?(/\S+) \(", listing, re.MULTILINE)):
        if not Path(path).is_relative_to(root):
            # The loader has no other name than its path, which is written into each program.
            _copy(
                Path(path),
                root / _LIBRARIES / name if name and "/" not in name else root / (name or path)[1:],
            )


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
