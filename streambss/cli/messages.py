"""Messages for the user. They go to stderr, so that stdout is free for samples or JSON."""

import re
import sys
from collections.abc import Callable, Iterable, Sequence

from streambss.report.summary import Summary
from streambss.report.text import describe_cleaning, describe_recording, format_table

# The library's errors that name a Python argument, and their wording for the command.
_ERROR_TRANSLATIONS: dict[str, str | Callable[[re.Match[str]], str]] = {
    r'channel (\d+) \(counted from 0\) is (\S+); remove it, or pass gaps="keep".*': lambda match: (
        f"channel {int(match[1]) + 1} is {match[2]}; repair the file, "
        "or convert it to .npy or CSV, in which such rows are skipped as gaps"
    ),
    r"^pick=.* (?=selects a channel twice)": "--pick ",
    r"^subtype=": "--subtype ",
}


def translate_error(error: object) -> str:
    """Return an error's message in terms of flags, and with channels counted from 1."""
    message = str(error)
    for pattern, replacement in _ERROR_TRANSLATIONS.items():
        message = re.sub(pattern, replacement, message)
    return message


def escape_controls(text: object) -> str:
    """Return `text` with control characters escaped, so that a name cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def print_message(text: object) -> None:
    # Not click.echo: a live display replaces sys.stderr by a proxy that prints above it.
    print(escape_controls(text), file=sys.stderr, flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*headings, box=None, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*map(escape_controls, row))
    Console(stderr=True, markup=False, highlight=False, emoji=False).print(table)


def print_summary(summary: Summary) -> None:
    for line in describe_recording(summary):
        print_message(line)
    headings, rows = format_table(summary)
    if rows:
        print_table(headings, rows)
    for problem in summary.problems:
        print_message(f"Problem: {problem}")
    for line in describe_cleaning(summary):
        print_message(line)
    for path in summary.written:
        print_message(f"Wrote {path}")
