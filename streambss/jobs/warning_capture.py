"""Capturing the warnings of one job while other threads run other jobs."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial

from streambss.errors import InputWarning, SeparationWarning

# The warning filters belong to the whole process, so concurrent jobs share one catch_warnings.
_shared_context, _shared_context_lock = ExitStack(), threading.Lock()
_capturing_threads: set[int] = set()
_captured_messages = ContextVar[list[str]]("captured_messages")


@contextmanager
def capture_thread_warnings() -> Iterator[list[str]]:
    """Yield a list that collects the distinct warning messages of the current context."""
    thread_id, messages = threading.get_ident(), list[str]()
    with _shared_context_lock:
        if not _capturing_threads:
            _shared_context.enter_context(warnings.catch_warnings())
            warnings.simplefilter("always", InputWarning)
            warnings.simplefilter("ignore", SeparationWarning)  # The summary lists these.
            warnings.showwarning = partial(_record_warning, warnings.showwarning)
        _capturing_threads.add(thread_id)
    token = _captured_messages.set(messages)
    try:
        yield messages
    finally:
        _captured_messages.reset(token)
        with _shared_context_lock:
            _capturing_threads.remove(thread_id)
            if not _capturing_threads:
                _shared_context.close()


def _record_warning(
    show_warning: Callable[..., None], message: Warning | str, *details: object
) -> None:
    if (messages := _captured_messages.get(None)) is None:
        show_warning(message, *details)
    elif str(message) not in messages:
        messages.append(str(message))
