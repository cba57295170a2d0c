"""Ctrl-C during compiled code."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def unwrap_interrupts() -> Iterator[None]:
    """Re-raise the `KeyboardInterrupt` that caused a `SystemError`, with that error's notes.

    numba calls Python code to box the arrays that a kernel returns, and ignores its failure. A
    SIGINT that arrived during the kernel is raised there, so the interpreter reports a function
    that "returned a result with an exception set", once for each array.
    """
    try:
        yield
    except SystemError as error:
        cause: BaseException | None = error
        while isinstance(cause, SystemError):
            cause = cause.__cause__
        if not isinstance(cause, KeyboardInterrupt):
            raise
        for note in getattr(error, "__notes__", ()):
            cause.add_note(note)
        raise cause from None
