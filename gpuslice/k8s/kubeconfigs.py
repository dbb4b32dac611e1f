"""Reads a kubeconfig with the official client. That is slow to import, so a pod does without this module."""

import logging
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

from kubernetes import client
from kubernetes.config import kube_config

from gpuslice import errors


class LoginError(errors.UserError):
    """The kubeconfig's credential plugin failed."""


class _Loader(kube_config.KubeConfigLoader):  # type: ignore[misc]
    def _load_from_exec_plugin(self) -> bool:
        """The client only logs a failure and goes on anonymously, which would look like missing rights."""
        if "exec" not in self._user:
            return False
        causes: list[str] = []

        def keep(record: logging.LogRecord) -> bool:
            causes.append(record.getMessage().strip())
            return False

        logging.root.addFilter(keep)
        try:
            if super()._load_from_exec_plugin():
                return True
        finally:
            logging.root.removeFilter(keep)
        command = self._user["exec"].safe_get("command")
        raise LoginError(f"your login has expired, or {command} failed: {'; '.join(causes)}. Log in again.")


def load(path: str | None, context: str | None) -> Any:
    """The client's configuration, whose `proxy` is the kubeconfig's own and never a variable's."""
    merged = kube_config.KubeConfigMerger(path or kube_config.KUBE_CONFIG_DEFAULT_LOCATION).config
    if merged is None:
        raise kube_config.ConfigException("Invalid kube-config file. No configuration found.")
    loader, configuration = _Loader(merged, context, config_base_path=None), client.Configuration()
    loader.load_and_set(configuration)
    configuration.proxy = loader._cluster.safe_get("proxy-url")
    configuration.impersonation = list(_impersonation(loader._user.value if loader._user else {}))
    return configuration


def _impersonation(user: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The headers by which kubectl acts as someone else. The client ignores these fields."""
    for field, header in (("as", "Impersonate-User"), ("as-uid", "Impersonate-Uid")):
        if user.get(field):
            yield header, str(user[field])
    for group in user.get("as-groups") or ():
        yield "Impersonate-Group", str(group)
    for key, values in (user.get("as-user-extra") or {}).items():
        yield from ((f"Impersonate-Extra-{urllib.parse.quote(key, safe='')}", str(value)) for value in values)


def namespace(path: str | None, context: str | None) -> str:
    every, current = kube_config.list_kube_config_contexts(path)
    chosen = next(entry for entry in every if entry["name"] == context) if context else current
    return str(chosen["context"].get("namespace") or "default")
