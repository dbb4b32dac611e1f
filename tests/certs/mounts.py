"""A directory that changes as the kubelet changes a mounted Secret."""

import pathlib
import shutil
import tempfile

from certs import authority, rotation


def write(directory: pathlib.Path, pair: authority.Pair) -> None:
    directory.mkdir(exist_ok=True)
    data = directory / "..data"
    old = data.resolve() if data.is_symlink() else None
    new = pathlib.Path(tempfile.mkdtemp(prefix="..", dir=directory))
    (new / rotation.CERTIFICATE_FILE).write_bytes(pair.certificate)
    (new / rotation.KEY_FILE).write_bytes(pair.key)
    (directory / "..data_tmp").symlink_to(new.name)
    (directory / "..data_tmp").replace(data)
    if old:
        shutil.rmtree(old)
    else:
        for name in (rotation.CERTIFICATE_FILE, rotation.KEY_FILE):
            (directory / name).symlink_to(f"..data/{name}")
