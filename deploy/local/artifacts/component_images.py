"""Builds the images that the chart needs with no Docker and no registry: gpuslice from its wheel, on a
copy of this Python, and kube-scheduler from the cluster's own binary."""

import compileall
import functools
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

from deploy.local import layout, messages, programs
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
    "_tkinter.*",
)
# It only reads kubeconfigs, which no pod has. Every cluster would have to unpack its 1,700 files.
_UNUSED_IN_PODS = "kubernetes"
_ENVIRONMENT = (
    "PATH=/usr/local/bin",
    "PYTHONHOME=/usr/local",
    f"PYTHONPATH=/{_SITE}",
    f"LD_LIBRARY_PATH=/{_LIBRARIES}",
    "PYTHONUNBUFFERED=1",
)


def write_gpuslice(target: Path, tag: str, checkout: Path = layout.CHECKOUT) -> None:
    sources = sorted(
        path
        for name in PACKAGES
        for path in (checkout / name).rglob("*.*")
        if "__pycache__" not in path.parts
    )
    files = [*sources, *(checkout / name for name in _BUILD_FILES)]
    wheel = _layer(
        "wheel",
        [sys.version, *(f"{path.relative_to(checkout)}{path.read_text()}" for path in files)],
        functools.partial(_wheel, checkout),
    )
    config = {
        "Env": _ENVIRONMENT,
        "Entrypoint": ["python3", f"/{_SITE}/gpuslice-command"],
        "User": "65532:65532",
    }
    images.write(target, f"{GPUSLICE}:{tag}", [_python_layer(), wheel], config)


def write_scheduler(target: Path, program: Path, tag: str) -> None:
    def fill(root: Path) -> None:
        _copy(program, root / "usr/local/bin/kube-scheduler")
        # It needs the system's loader, which ldd lists only for a program that also has libraries.
        _copy_libraries([program, Path("/bin/sh")], root)

    layer = _layer("scheduler", [str(program), tag], fill)
    images.write(target, f"{SCHEDULER}:{tag}", [layer], {"Env": _ENVIRONMENT})


@functools.cache
def _python_layer() -> images.Layer:
    needed = [package for package in _dependencies("gpuslice") if package.name != _UNUSED_IN_PODS]
    versions = sorted(f"{package.name} {package.version}" for package in needed)
    return _layer("python", [sys.version, *versions], lambda root: _base(root, needed))


def _layer(name: str, inputs: Iterable[str], fill: Callable[[Path], None]) -> images.Layer:
    def build(directory: Path) -> None:
        messages.say(f"building the image layer {name}")
        with tempfile.TemporaryDirectory() as root, tarfile.open(directory / "layer.tar", "w") as tar:
            fill(Path(root))
            for top in Path(root).iterdir():
                tar.add(top, top.name, filter=_readable)
        (directory / "digest").write_text(images.read_layer(directory / "layer.tar").sha256)

    directory = cache.entry(f"layer-{name}", build, [Path(__file__).read_text(), *inputs])
    return images.Layer(directory / "layer.tar", (directory / "digest").read_text())


def _readable(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.mode = 0o755
    member.mtime = int(member.mtime)  # as compiled files record it, and without an extended header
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


def _wheel(checkout: Path, root: Path) -> None:
    with tempfile.TemporaryDirectory() as work:
        source = Path(work, "source")  # a copy, since setuptools leaves files in what it builds
        for name in PACKAGES:
            shutil.copytree(checkout / name, source / name, ignore=_NOT_NEEDED)
        for name in _BUILD_FILES:
            _copy(checkout / name, source / name)
        script = "import sys; from setuptools import build_meta; build_meta.build_wheel(sys.argv[1])"
        programs.run([sys.executable, "-c", script, work], "cannot build the wheel", cwd=source)
        with zipfile.ZipFile(next(Path(work).glob("*.whl"))) as wheel:
            wheel.extractall(root / _SITE)
    (root / _SITE / "gpuslice-command").write_text(
        "from cli import main\n\nmain.main(prog_name='gpuslice')\n"
    )
    compileall.compile_dir(root, quiet=2, stripdir=str(root), prependdir="/")


def _copy_libraries(binaries: list[Path], root: Path) -> None:
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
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
