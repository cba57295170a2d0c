"""The decorators with which every inner loop is compiled.

A first run waits for every kernel that it uses. A kernel that calls another is compiled with its
own copy of it, and numpy's functions are compiled too, for each array type. Kernels are therefore
best kept to plain loops that are called from Python.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, cast

import numba
import numpy as np
from numba.core import event
from numba.extending import register_jitable

from streambss._kernels.cache import PackageFunctionCache

# Enough to vectorize reductions. Full fastmath would also remove the checks for NaN.
_FASTMATH_FLAGS = {"reassoc", "contract", "nsz", "arcp"}
# A call between kernels would link to whichever copy of the callee was loaded first, and the copies
# round differently. With inlining, a result does not depend on what has run before.
_COMPILE_OPTIONS: dict[str, Any] = {
    "fastmath": _FASTMATH_FLAGS,
    "forceinline": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}


def jit_kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile `function` on first use, with a disk cache if possible. It releases the GIL."""
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        # As in compiled code, overflow and 0 / 0 give no warning.
        return cast(Function, np.errstate(all="ignore")(function))
    dispatcher = numba.njit(nogil=True, **_COMPILE_OPTIONS)(function)
    # The error means that neither the package's directory nor the user's cache is writable.
    with suppress(RuntimeError):
        dispatcher._cache = PackageFunctionCache(function)
    return cast(Function, dispatcher)


def jit_subroutine[Function: Callable[..., object]](function: Function) -> Function:
    """Make `function` callable from kernels, into which it is inlined."""
    return cast(Function, register_jitable(**_COMPILE_OPTIONS)(function))


@contextmanager
def measure_compile_time() -> Iterator[list[float]]:
    """Yield a list that, after the context, sums to the seconds spent compiling or loading."""
    seconds: list[float] = []
    with event.install_timer("numba:compiler_lock", seconds.append):
        yield seconds


class _FirstCompilationListener(event.Listener):
    def __init__(self, callback: Callable[[bool], None]) -> None:
        self._callbacks = [callback]

    def on_start(self, compile_event: Any) -> None:
        if self._callbacks:
            self._callbacks.pop()(bool(compile_event.data["dispatcher"].stats.cache_path))

    def on_end(self, compile_event: Any) -> None:
        """Only the start is reported."""


def notify_compilation(callback: Callable[[bool], None]) -> AbstractContextManager[object]:
    """Call ``callback(is_cached)`` when the first kernel in the context starts to compile."""
    return event.install_listener("numba:compile", _FirstCompilationListener(callback))
