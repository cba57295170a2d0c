"""Rejecting concurrent calls on an object whose methods release the GIL."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Concatenate, Protocol, Self

from streambss.errors import InputError


class CallGuard:
    """A reentrant lock. A copy of its owner gets a new one."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()


class _Guarded(Protocol):
    _call_guard: CallGuard


def reject_concurrent_calls[Owner: _Guarded, **Parameters, Result](
    method: Callable[Concatenate[Owner, Parameters], Result],
) -> Callable[Concatenate[Owner, Parameters], Result]:
    """Make `method` raise an `InputError`, rather than wait, while another thread is in one."""

    @wraps(method)
    def call_guarded(self: Owner, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        lock = self._call_guard.lock
        if not lock.acquire(blocking=False):
            raise InputError(
                f"this {type(self).__name__} is in use by another call; "
                "give each thread its own, or hold a lock"
            )
        try:
            return method(self, *args, **kwargs)
        finally:
            lock.release()

    return call_guarded
