"""The `streambss` command: its subcommands, and their exit codes."""

import gc
import importlib
import io
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from streambss._util.interrupts import unwrap_interrupts
from streambss.cli.messages import escape_controls, print_message, translate_error
from streambss.errors import InputWarning, SeparationWarning, StreamBSSError

# Each is the function of that name in the module of that name.
COMMAND_NAMES = ("demo", "separate", "inspect", "clean", "live", "devices")
# What shells report for a program that SIGINT ended.
INTERRUPTED_EXIT_CODE = 130
# Allocations before the first garbage collection, and between later ones. Importing numba and scipy
# creates fewer long-lived objects than the first. At Python's default threshold, traversing them
# repeatedly takes a fifth of the startup time.
INITIAL_GC_THRESHOLD, GC_THRESHOLD = 300_000, 50_000


@contextmanager
def _print_warnings_once() -> Iterator[None]:
    printed_messages: set[str] = set()

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        # A job that reads its input several times raises the same warning each time.
        if str(message) not in printed_messages:
            printed_messages.add(str(message))
            print_message(f"Warning: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", InputWarning)
        warnings.simplefilter("ignore", SeparationWarning)  # The summary lists these.
        warnings.showwarning = show_warning
        yield


def _reserve_closed_streams() -> None:
    """Open the null device in place of each standard stream that was closed at startup.

    Otherwise `print` sends messages to stdout, and the next file that is opened gets the stream's
    descriptor, to which C libraries write. stdin and stdout are opened in the opposite direction,
    so that using them is still an error.
    """
    streams = (
        ("stdin", os.O_WRONLY, "r"),
        ("stdout", os.O_RDONLY, "w"),
        ("stderr", os.O_WRONLY, "w"),
    )
    for name, flags, mode in streams:
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, flags)  # The lowest free one is the stream's own.
            os.set_inheritable(descriptor, True)
            # Unbuffered output, so that no failed write is repeated at exit.
            file = os.fdopen(descriptor, f"{mode}b", buffering=-1 if mode == "r" else 0)
            stream = io.TextIOWrapper(file, errors="backslashreplace", write_through=True)
            setattr(sys, name, stream)


class LazyCommandGroup(click.Group):
    """Imports subcommands on use, and reports expected errors and Ctrl-C in one line."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run as the only task of the process, with the garbage collector tuned for that."""
        _reserve_closed_streams()
        gc.set_threshold(INITIAL_GC_THRESHOLD)
        gc.callbacks.append(lambda *_: gc.set_threshold(GC_THRESHOLD))
        try:
            return super().__call__(*args, **kwargs)
        finally:
            gc.freeze()  # The operating system frees the rest faster than the interpreter.

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMAND_NAMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMAND_NAMES:
            return None
        return getattr(importlib.import_module(f"streambss.cli.{cmd_name}"), cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand as error:  # click suggests only commands that are imported.
            raise click.NoSuchCommand(
                error.command_name, possibilities=COMMAND_NAMES, ctx=ctx
            ) from None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _print_warnings_once(), unwrap_interrupts():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # The reader has closed the pipe, as `head` does; click exits quietly.
        except (StreamBSSError, OSError) as error:
            message = translate_error(error) + _format_notes(error)
            raise click.ClickException(escape_controls(message)) from error
        except KeyboardInterrupt as error:
            print_message(f"Interrupted{_format_notes(error)}")
            ctx.exit(INTERRUPTED_EXIT_CODE)


def _format_notes(error: BaseException) -> str:
    return "".join(f"; {note}" for note in getattr(error, "__notes__", ()))


@click.group(cls=LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="streambss")
def main() -> None:
    """Separate recordings and live signals into their sources, in bounded memory."""
