"""The base of the errors that a command shows as a message, without a traceback."""


class UserError(Exception):
    """A fault in the input or the surroundings, and not in gpuslice. Its text says what to do."""

    retry_after: float = 0  # the seconds for which a server asked not to be called again
