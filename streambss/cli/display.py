"""The status display of `streambss live`: level meters in a terminal, and log lines elsewhere.

It runs on its own thread, so a slow or paused terminal never blocks the processing.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import starmap, zip_longest

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from streambss.cli.keys import open_keyboard
from streambss.cli.messages import escape_controls, print_message
from streambss.diagnostics import Diagnosis
from streambss.jobs.live.monitor import INPUT_SELECTION
from streambss.jobs.live.session import STATUS_INTERVAL_SECONDS, LiveSession
from streambss.jobs.live.status import Status

# Often enough to show progress, and the log of an hour is still readable.
LOG_INTERVAL_SECONDS = 2.0
# From full scale down to about the noise of a quiet room.
METER_RANGE_DB = 60
# Above this RMS level, the peaks of speech clip.
MAX_SAFE_LEVEL_DB = -12
# The lines that are not meters: the title, the headings, the keys, and a few problems.
RESERVED_LINE_COUNT = 12
MIXING_LABELS = {None: "", "auto": "deciding", "instant": "instantaneous", "room": "room"}


def _format_diagnosis(diagnosis: Diagnosis, is_speaking: bool) -> Text:
    if is_speaking and not diagnosis.problem:
        return Text("● speaking", "bold green")
    if not diagnosis.live:
        return Text("silent", "dim")
    if diagnosis.problem:
        return Text("not separated", "red")
    return Text("settled", "green") if diagnosis.settled else Text("learning", "yellow")


def _format_metrics(status: Status) -> Text:
    diagnostics = status.diagnostics
    mixing = "fixed by the model" if diagnostics.is_fixed else MIXING_LABELS[diagnostics.mixing]
    return Text.assemble(
        f"mixing {mixing}   " if diagnostics.removed_indices is None else "cleaning   ",
        (f"load {status.load:.0%}", "red" if status.load >= 1 else ""),
        f"   delay {status.delay_seconds * 1000:.0f} ms   ",
        (f"lost {status.lost_count:,}", "bold red" if status.lost_count else ""),
    )


def format_log_line(status: Status) -> str:
    diagnostics = status.diagnostics
    fields = [f"{status.elapsed_seconds:7.1f} s", _format_metrics(status).plain]
    if live := [output for output in diagnostics.outputs if output.live]:
        fields.append(f"settled {sum(output.settled for output in live)} of {len(live)}")
    fields += diagnostics.notes
    if numbers := [str(number) for number, speaks in enumerate(diagnostics.speaking, 1) if speaks]:
        fields.append(f"speaking {', '.join(numbers)}")
    return "   ".join(fields)


def _render_meters(
    names: Sequence[str],
    levels: Sequence[float],
    labels: Sequence[Text],
    playing_index: int | None,
    full_scale: float | None,
    size: tuple[int, int],
) -> Table:
    """Return a row for each channel that fits in `size`. `full_scale` is None for audio."""
    column_count, line_count = size
    table = Table.grid(padding=(0, 1))
    bar_width = max(10, min(METER_RANGE_DB, column_count - 40))
    for index, width in enumerate((1, 12, bar_width, 9, 13)):
        table.add_column(width=width, no_wrap=True, justify="right" if index == 3 else "left")
    shown_count = len(names) if len(names) <= line_count else line_count - 1
    for index in range(shown_count):
        level = levels[index] / (full_scale or 1)
        level_db = 20 * math.log10(level) if level > 0 else -math.inf
        filled_width = round(bar_width * min(1, max(0, 1 + level_db / METER_RANGE_DB)))
        color = "red" if full_scale is None and level_db > MAX_SAFE_LEVEL_DB else "cyan"
        table.add_row(
            Text("▶" if index == playing_index else "", "bold"),
            Text(escape_controls(names[index]), "bold" if index == playing_index else ""),
            Text.assemble(("█" * filled_width, color), ("·" * (bar_width - filled_width), "dim")),
            f"{level_db:.0f} dB" if full_scale is None else f"{levels[index]:.3g}",
            labels[index] if labels else "",
        )
    if shown_count < len(names):
        table.add_row("", Text(f"+{len(names) - shown_count} more", "dim"))
    return table


def render_screen(
    session: LiveSession, status: Status, column_count: int, line_count: int
) -> RenderableType:
    source, selection, diagnostics = session.source, session.monitor.selection, status.diagnostics
    minutes, seconds = divmod(int(status.elapsed_seconds), 60)
    title = Text.assemble(
        (escape_controls(source.name), "bold"),
        f"   {source.samplerate:g} Hz   {minutes}:{seconds:02}",
        ("   ● recording" if session.is_recording else "", "red"),
    )
    input_levels, output_levels = status.input_levels.tolist(), status.output_levels.tolist()
    full_scale = None if source.origin.is_audio else max(input_levels + output_levels) or 1.0
    size = column_count, max(2, (line_count - RESERVED_LINE_COUNT) // 2)
    labels = list(
        starmap(_format_diagnosis, zip_longest(diagnostics.outputs, diagnostics.speaking))
    )
    playing_input = 0 if selection == INPUT_SELECTION else None
    playing_output = selection - 1 if selection else None
    keys = f"1-{min(9, len(output_levels))} hear an output   n next   i the input   m mute   q quit"
    return Group(
        title,
        _format_metrics(status),
        Text("\nIn", "bold"),
        _render_meters(session.input_names, input_levels, (), playing_input, full_scale, size),
        Text("Out", "bold"),
        _render_meters(
            session.output_names, output_levels, labels, playing_output, full_scale, size
        ),
        *(Text(escape_controls(note)) for note in diagnostics.notes),
        *(Text(escape_controls(problem), "yellow") for problem in diagnostics.problems),
        Text(f"\n{keys}", "dim"),
    )


def handle_key(session: LiveSession, key: str) -> None:
    monitor, output_count = session.monitor, len(session.output_names)
    selections = {str(number): number for number in range(1, output_count + 1)}
    selections |= {"i": INPUT_SELECTION, "n": (monitor.selection or 0) % output_count + 1}
    if key == "q":
        session.source.stop()
    elif key == "m":
        monitor.selection = None
    elif key in selections:
        monitor.selection = selections[key]


@contextmanager
def _poll_status(
    callback: Callable[[Status], None], session: LiveSession, interval_seconds: float
) -> Iterator[None]:
    stop_event = threading.Event()

    def run_loop() -> None:
        with suppress(OSError):  # A closed terminal or pipe ends the display, but not the run.
            while not stop_event.wait(interval_seconds):
                if status := session.status:
                    callback(status)

    thread = threading.Thread(target=run_loop, name="display", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


@contextmanager
def show_status(session: LiveSession) -> Iterator[None]:
    """Display the session's status for the duration of the context."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    if not console.is_interactive:
        logged_problems: tuple[str, ...] = ()

        def log_status(status: Status) -> None:
            nonlocal logged_problems
            print_message(format_log_line(status))
            for problem in status.diagnostics.problems:
                if problem not in logged_problems:
                    print_message(f"Problem: {problem}")
            logged_problems = status.diagnostics.problems

        with _poll_status(log_status, session, LOG_INTERVAL_SECONDS):
            yield
        return

    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    with open_keyboard() as read_keys, live:

        def draw_status(status: Status) -> None:
            for key in read_keys():
                handle_key(session, key.lower())
            live.update(render_screen(session, status, *console.size), refresh=True)

        with _poll_status(draw_status, session, STATUS_INTERVAL_SECONDS):
            yield
