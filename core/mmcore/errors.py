"""The errors that users see. Each message gives the cause and the remedy."""

from __future__ import annotations


class InvalidRequest(ValueError):
    """One request is refused; nothing else is affected. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class StartupError(ValueError):
    """The engine cannot start with this checkpoint or these arguments."""


class EngineError(RuntimeError):
    """A valid request failed while it ran, or the engine has stopped."""


class Overloaded(RuntimeError):
    """A valid request is refused for now, because a shared limit has been reached."""


def drop_tracebacks(error: BaseException | None) -> None:
    """For one that has been reported. If it crossed a future, it is in a cycle with its frames,
    which would hold the request's body and pixels until the next full collection.
    """
    while error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
