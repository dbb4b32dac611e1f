"""Calls the driver with a timeout. A call may never return, so it gets a thread that can be abandoned."""

import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent import futures
from typing import Any, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class HangError(Exception):
    def __init__(self) -> None:
        super().__init__("a call to the driver hangs; check the card with nvidia-smi and dmesg")


class Guard:
    """For one caller at a time. A key whose last call still hangs fails at once, or threads would pile up."""

    def __init__(self, thread_name: str) -> None:
        self._thread_name = thread_name
        self._last: dict[Hashable, futures.Future[Any]] = {}

    def hangs(self, key: Hashable) -> bool:
        return key in self._last and not self._last[key].done()

    def call_all(self, work: Callable[[K], T], keys: Iterable[K], timeout: float) -> dict[K, T | Exception]:
        """Runs `work` for all keys at the same time, and gives each one's result or error."""
        outcomes: dict[K, T | Exception] = {key: HangError() for key in keys}
        started = {key: self._start(work, key) for key in outcomes if not self.hangs(key)}
        futures.wait(started.values(), timeout)
        return outcomes | {key: call.result() for key, call in started.items() if call.done()}

    def call(self, work: Callable[[], T], key: Hashable, timeout: float) -> T | Exception:
        return self.call_all(lambda _: work(), [key], timeout)[key]

    def _start(self, work: Callable[[K], T], key: K) -> futures.Future[T | Exception]:
        call: futures.Future[T | Exception] = futures.Future()

        def run() -> None:
            try:
                call.set_result(work(key))
            except Exception as error:
                call.set_result(error)

        # Not an executor's thread, which would keep the process from ending.
        threading.Thread(target=run, name=self._thread_name, daemon=True).start()
        self._last[key] = call
        return call
