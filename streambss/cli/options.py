"""Flags that several commands share. Sources and channels are numbered from 1 here."""

import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from streambss.artifacts.names import ARTIFACT_NAMES, check_name
from streambss.jobs.settings import Seconds, Settings

Command = Callable[..., Any]
FILE_PATH = click.Path(dir_okay=False, path_type=Path)
# The maximum channel count.
MAX_RANGE_LENGTH = 1024


def _parse_source_count(text: str) -> int | str:
    if text == "auto":
        return text
    if not (text.isdecimal() and int(text) > 0):
        raise ValueError(f"{text!r} is neither a count of 1 or more nor 'auto'")
    return int(text)


def _parse_half_life(text: str) -> float | str | Seconds:
    if text == "auto":
        return text
    try:
        value = float(text.removesuffix("s"))
    except ValueError:
        value = math.nan
    if not value > 0:
        raise ValueError(f"{text!r} is none of: samples (48000), seconds (2s), inf, auto")
    return Seconds(value) if text.endswith("s") else value


def parse_positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(f"{text!r} is not a number above 0")
    return float(text)


def _parse_list(text: str) -> tuple[int | str, ...]:
    """Return names unchanged, and numbers and ranges from 1 as indices from 0."""
    items: list[int | str] = []
    for item in filter(None, map(str.strip, text.split(","))):
        if not (span := re.fullmatch(r"(\d+)(?: *- *(\d+))?", item)):
            items.append(item)
            continue
        first, last = int(span[1]), int(span[2] or span[1])
        if not 0 < first <= last < first + MAX_RANGE_LENGTH:
            raise ValueError(
                f"{item!r} is neither a number from 1 "
                f"nor an ascending range of up to {MAX_RANGE_LENGTH}"
            )
        items += range(first - 1, last)
    if not items:
        raise ValueError(f"{text!r} is not a list of names or of numbers from 1")
    return tuple(items)


def _parse_selection(text: str) -> tuple[int | str, ...]:
    items = () if text == "none" else _parse_list(text)
    return tuple(check_name(item) if isinstance(item, str) else item for item in items)


_SETTINGS_FLAGS = {
    "n_sources": click.option(
        "--sources",
        "n_sources",
        type=_parse_source_count,
        metavar="N|auto",
        help="Keep the N strongest sources, or find N.  [default: all that carry signal]",
    ),
    "contrast": click.option(
        "--contrast",
        default="auto",
        metavar="NAME",
        help="What is minimised: auto picks for each source; or linf, infomax.",
    ),
    "half_life": click.option(
        "--half-life",
        type=_parse_half_life,
        default="auto",
        metavar="SAMPLES|Ts|inf|auto",
        help="Age at which old samples count half, as 48000 or 2s; auto follows the mixing.",
    ),
    "mixing": click.option(
        "--mixing",
        type=click.Choice(["auto", "instant", "room"]),
        default="auto",
        help="One matrix, or filters for delays and echoes; auto decides from the signal.",
    ),
    "highpass": click.option(
        "--highpass",
        type=parse_positive,
        metavar="HZ",
        help="Learn on a copy filtered above HZ, and apply the result to the unfiltered data.",
    ),
    "model": click.option(
        "--model",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="Use a separator that --save-model wrote.",
    ),
}


def add_settings_flags(*, excluded: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Add --sources, --contrast, --half-life, --mixing, --highpass and --model to a command.

    The command receives them as one argument, ``settings``, a `Settings`. It will run
    kernels, so the compilation notice is enabled too.
    """
    names = [name for name in _SETTINGS_FLAGS if name not in excluded]

    def decorate_command(command: Command) -> Command:
        @functools.wraps(command)
        def invoke_with_settings(**arguments: Any) -> Any:
            from streambss.cli.compiling import announce_compiling

            announce_compiling()
            settings = Settings(**{name: arguments.pop(name) for name in names})
            return command(settings=settings, **arguments)

        for name in reversed(names):
            _SETTINGS_FLAGS[name](invoke_with_settings)
        return invoke_with_settings

    return decorate_command


pick = click.option(
    "--pick",
    type=_parse_list,
    metavar="LIST",
    help="Use only these channels, by name or by number from 1, as Fp1,Fp2 or 1-32,35.",
)
save_model = click.option(
    "--save-model", type=FILE_PATH, help="Save what was learned, for --model."
)
turns = click.option(
    "--turns",
    type=click.Path(path_type=Path),
    metavar="FILE.rttm",
    help="Write who speaks when. It implies a room.",
)
force = click.option("--force", is_flag=True, help="Replace outputs that exist.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
# Both give a tuple of names and of indices from 0, or None.
drop = click.option(
    "--drop",
    type=_parse_selection,
    metavar="LIST|none",
    help=f"What to remove: {', '.join(ARTIFACT_NAMES)}, like:CHANNEL, "
    "and sources by number, as 1,4-6.",
)
events = click.option(
    "--events",
    type=click.Path(path_type=Path),
    metavar="FILE.tsv",
    help="Write each interval that --drop corrects, as BIDS events.",
)
keep = click.option(
    "--keep",
    type=_parse_selection,
    metavar="LIST|none",
    help="Sources to keep; the others are removed.",
)
