"""Cooperative cancellation of a job on a worker's thread, which Ctrl-C does not reach."""

from collections.abc import Callable
from contextvars import ContextVar

#: Returns whether the job that runs in the current context has been cancelled.
cancellation_flag = ContextVar[Callable[[], bool]]("cancellation_flag")


class JobCancelled(BaseException):
    """Like `KeyboardInterrupt`, it passes through ``except Exception``."""


def raise_if_cancelled() -> None:
    if (is_cancelled := cancellation_flag.get(None)) and is_cancelled():
        raise JobCancelled
