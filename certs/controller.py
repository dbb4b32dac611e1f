"""Where there is no cert-manager, updates the TLS Secret, the CA bundles and this replica's files."""

import base64
import datetime
import logging
import pathlib
import threading
import time
from typing import Any

from certs import renewal
from gpuslice.api import names
from gpuslice.k8s import kube
from gpuslice.server import logs, loops

log = logging.getLogger(__name__)

POLL_SECONDS = 3.0
_SETTLE_SECONDS = 5.0  # for every API server to have read a changed bundle


class Controller:
    def __init__(self, api: kube.Client, namespace: str, directory: pathlib.Path) -> None:
        self._api = api
        self._secret = f"/api/v1/namespaces/{namespace}/secrets/{names.SELF_SIGNED_SECRET}"
        self._host = f"{names.WEBHOOK_SERVICE}.{namespace}.svc"
        self._directory = directory
        self._trusted_from: tuple[bytes, float] = (b"", 0)

    def wait_for_files(self) -> None:
        problems = logs.Problems(log)
        while True:
            try:
                if self._step_now():
                    return
                time.sleep(0.2)
            except kube.ApiError as error:
                problems.report(f"cannot get the webhook's certificate yet: {error}")
                time.sleep(1)

    def start(self) -> None:
        loops.Loop("renewing the certificates", self._step_now, threading.Event(), POLL_SECONDS).start()

    def step(self, now: datetime.datetime) -> bool:
        """Whether there is a certificate to serve. A write fails if the object changed since it was read."""
        # The rules are read before the Secret: then a bundle made from an older Secret cannot be written.
        configurations = {path: self._api.get(path) for path in names.WEBHOOK_CONFIGURATIONS}
        secret = self._api.get(self._secret)
        stored = {name: base64.b64decode(text) for name, text in secret.get("data", {}).items()}
        bundles = [_bundle(rule) for config in configurations.values() for rule in config["webhooks"]]
        files = renewal.next_files(stored, self._host, now, trusted=self._is_trusted(stored, bundles, now))
        if files != stored:
            data = {name: base64.b64encode(content).decode() for name, content in files.items()}
            self._api.patch(self._secret, {"metadata": _version(secret), "data": data})
            log.info("renewed %s", " and ".join(name for name in files if files[name] != stored.get(name)))
        wanted = renewal.next_bundle(bundles, files, now)
        for path, configuration in configurations.items():
            if any(_bundle(rule) != wanted for rule in configuration["webhooks"]):
                for rule in configuration["webhooks"]:
                    rule["clientConfig"]["caBundle"] = base64.b64encode(wanted).decode()
                self._api.patch(
                    path, {"metadata": _version(configuration), "webhooks": configuration["webhooks"]}
                )
        return self._save(files)

    def _step_now(self) -> bool:
        with kube.ignoring(409):  # another replica took the step
            return self.step(datetime.datetime.now(datetime.UTC))
        return False

    def _is_trusted(self, files: renewal.Files, bundles: list[bytes], now: datetime.datetime) -> bool:
        issuer = files.get(renewal.CA_FILES[0], b"")
        if not issuer or any(issuer not in bundle for bundle in bundles):
            return False
        if self._trusted_from[0] != issuer:
            is_first = all(bundle == issuer for bundle in bundles)  # nothing that worked can be disturbed
            self._trusted_from = (issuer, now.timestamp() + (0 if is_first else _SETTLE_SECONDS))
        return now.timestamp() >= self._trusted_from[1]

    def _save(self, files: renewal.Files) -> bool:
        if not all(name in files for name in renewal.LEAF_FILES):
            return False
        for name in renewal.LEAF_FILES:
            path, draft = self._directory / name, self._directory / f".{name}"
            if not path.exists() or path.read_bytes() != files[name]:
                draft.touch(mode=0o600)
                draft.write_bytes(files[name])
                draft.replace(path)
        return True


def _bundle(rule: dict[str, Any]) -> bytes:
    return base64.b64decode(rule["clientConfig"].get("caBundle", ""))


def _version(item: dict[str, Any]) -> dict[str, str]:
    return {"resourceVersion": item["metadata"]["resourceVersion"]}
