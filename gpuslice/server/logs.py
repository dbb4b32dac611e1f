"""Logs as one JSON object a line, so that users' text cannot forge a line and a pod can be followed."""

import datetime
import json
import logging

from gpuslice.api import objects


def about(pod: objects.Object) -> dict[str, str]:
    """The `extra` for a log call that concerns a pod."""
    return {"pod": pod.key, "uid": pod.metadata.uid}


class Problems:
    """Logs a problem when it appears or changes, so that a loop does not repeat it at every step."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._last: dict[str, str] = {}

    def report(self, problem: str | None, subject: str = "", error: Exception | None = None) -> None:
        """None says that the problem with `subject` is over. An `error` adds its traceback."""
        if problem is None:
            self._last.pop(subject, None)
        elif self._last.get(subject) != problem:
            self._last[subject] = problem
            self._log.log(logging.ERROR if error else logging.WARNING, "%s", problem, exc_info=error)


class _Formatter(logging.Formatter):
    def __init__(self, part: str) -> None:
        super().__init__()
        self._part = part

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        entry = {
            "time": moment.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "part": self._part,
            "message": record.getMessage(),
            **{key: getattr(record, key) for key in ("pod", "uid") if hasattr(record, key)},
        }
        if record.exc_info:
            entry["error"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure(part: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(part))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.getLogger("urllib3").setLevel(logging.ERROR)
