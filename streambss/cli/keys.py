"""Non-blocking input of single key presses."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

# click.getchar blocks in raw mode, which disables Ctrl-C and corrupts the display.
if sys.platform == "win32":
    import msvcrt

    @contextmanager
    def open_keyboard() -> Iterator[Callable[[], str]]:
        """Yield a function that returns the keys pressed since its last call."""
        yield lambda: msvcrt.getwch() if msvcrt.kbhit() else ""

else:
    import select
    import termios
    import tty

    def _read_keys() -> str:
        return os.read(0, 64).decode(errors="ignore") if select.select([0], [], [], 0)[0] else ""

    def _has_keyboard() -> bool:
        # A background job is stopped if it touches the terminal's settings.
        try:
            return os.tcgetpgrp(0) == os.getpgrp()
        except OSError:
            return False

    @contextmanager
    def open_keyboard() -> Iterator[Callable[[], str]]:
        """Yield a function that returns the keys pressed since its last call."""
        if not _has_keyboard():
            yield lambda: ""
            return
        settings = termios.tcgetattr(0)
        try:
            tty.setcbreak(0)
            yield lambda: _read_keys() if _has_keyboard() else ""
        finally:
            with suppress(termios.error):  # The terminal may have been closed.
                termios.tcsetattr(0, termios.TCSAFLUSH, settings)
