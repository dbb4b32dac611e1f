"""Where cards come from. The rest of the agent cannot tell real ones from simulated ones."""

from typing import Protocol

from gpuslice import records


class CardsError(Exception):
    """The cards cannot be read. The text says what to do."""


class Source(Protocol):
    poll_seconds: float

    def read(self) -> tuple[records.Card, ...]:
        """The cards as they are now, or a CardsError."""
