"""`streambss live`."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from streambss.cli import options
from streambss.cli.messages import print_message, print_summary
from streambss.errors import DeviceError, InputError
from streambss.jobs.selection import SelectionItems, SourceSelection
from streambss.jobs.settings import Settings

if TYPE_CHECKING:
    from streambss.io.devices.capture import Capture
    from streambss.io.recording import ChannelPick

# Ctrl-C, `kill`, and a closed terminal. Each is an ordinary way to end a live run.
_STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


@click.command()
@click.option("--device", help="Input device, by number or name from `streambss devices`.")
@click.option(
    "--channels",
    type=click.IntRange(min=1),
    metavar="N",
    help="Channels to open.  [default: all, or 2 from a sound server]",
)
@click.option(
    "--samplerate",
    type=options.parse_positive,
    metavar="HZ",
    help="In place of the input's own rate.",
)
@click.option("--input", "file", metavar="FILE", help="Replay this file in real time instead.")
@click.option("--lsl-in", metavar="NAME", help="Read this Lab Streaming Layer stream instead.")
@options.pick
@click.option("--duration", type=options.parse_positive, metavar="S", help="Stop after S seconds.")
@click.option("--record", metavar="FILE", help="Write the outputs to this file; - is stdout.")
@click.option("--record-input", metavar="FILE", help="Write the input to this file.")
@click.option(
    "--play", type=click.IntRange(min=1), metavar="K", help="Play output K. Wear headphones."
)
@click.option("--output-device", help="The device that plays, by number or name.")
@click.option("--lsl-out", metavar="NAME", help="Publish the outputs to the local network by LSL.")
@options.add_settings_flags()
@click.option("--fixed", is_flag=True, help="Apply --model as it is, without learning.")
@options.drop
@options.keep
@options.events
@click.option(
    "--turns",
    type=click.Path(path_type=Path),
    metavar="FILE.rttm",
    help="Write each turn as it ends; - is stdout. It implies a room.",
)
@options.save_model
@options.force
def live(
    *,
    settings: Settings,
    record: str | None,
    record_input: str | None,
    play: int | None,
    output_device: str | None,
    lsl_out: str | None,
    fixed: bool,
    drop: SelectionItems | None,
    keep: SelectionItems | None,
    events: Path | None,
    turns: Path | None,
    save_model: Path | None,
    force: bool,
    device: str | None,
    channels: int | None,
    samplerate: float | None,
    file: str | None,
    lsl_in: str | None,
    pick: ChannelPick,
    duration: float | None,
) -> None:
    """Separate a microphone array or a sensor stream as it arrives.

    It runs until Ctrl-C or q. Nothing is played, written or published unless you ask. With --drop
    or --keep, the outputs are the input's channels, cleaned. Numbers there need a --model.
    """
    from streambss.cli.display import show_status
    from streambss.io.checks import check_distinct_paths, check_output_path
    from streambss.io.reader import PIPE_PATH
    from streambss.jobs.live.session import LiveSession, Sinks
    from streambss.jobs.spec import Job

    selection = None
    if drop is not None or keep is not None:
        selection = SourceSelection.from_arguments(drop, keep)
    elif events:
        raise InputError("--events lists what cleaning corrects, so it needs --drop or --keep")
    job = Job(
        inputs=(file,) if file else (),
        settings=settings,
        fixed=fixed or bool(selection),
        cleaning=selection,
        save_model=save_model,
        turns=turns,
        events=events,
        force=force,
    )
    targets = [
        Path(name) for name in (record, record_input, save_model, turns, events) if name is not None
    ]
    check_distinct_paths(targets, "--record, --record-input, --events, --turns and --save-model")

    open_channels = partial(
        _open_source, device, channels, samplerate, file, lsl_in, duration, bool(selection)
    )
    source = settings.open_input(open_channels, pick)
    target_files = [path for path in targets if str(path) != PIPE_PATH]
    for path in target_files:
        check_output_path(path, [*job.input_paths, *source.origin.header.paths], force)
    device_error = None
    sinks = Sinks(record, record_input, play, output_device, lsl_out)
    with LiveSession(job, source, sinks) as session:
        print_message(
            f"Listening to {source.name} at {source.samplerate:g} Hz. Ctrl-C ends the run."
        )
        try:
            with _stop_on_signals(source.stop), show_status(session):
                session.process_stream()
        except DeviceError as error:
            device_error = error
        if not session.sample_count:
            raise device_error or InputError("the run ended before any sample had arrived")

    summary = session.save_results()
    print_message(f"Lost samples: {source.lost:,}.")
    carried = list(map(asdict, source.origin.header.list_companions()))
    print_summary(replace(summary, carried=carried, written=list(map(str, target_files))))
    if device_error:
        raise device_error


def _open_source(
    device: str | None,
    channels: int | None,
    samplerate: float | None,
    file: str | None,
    lsl_in: str | None,
    duration: float | None,
    carry_unpicked: bool,
    pick: ChannelPick,
) -> Capture:
    from streambss.io.devices.lsl import LslInlet
    from streambss.io.devices.microphone import microphone
    from streambss.io.devices.replay import Replay
    from streambss.io.files import read
    from streambss.io.reader import PIPE_PATH, format_input_name

    if sum(flag is not None for flag in (device, file, lsl_in)) > 1:
        raise InputError("give only one of --device, --input and --lsl-in")
    if lsl_in is not None:
        if channels or samplerate:
            raise InputError("an LSL stream sets its own channels and rate; choose with --pick")
        return LslInlet(lsl_in, duration=duration, pick=pick, carry_unpicked=carry_unpicked)
    if file is None:
        return microphone(
            device,
            channels=channels,
            samplerate=samplerate,
            duration=duration,
            pick=pick,
            carry_unpicked=carry_unpicked,
        )
    if channels:
        raise InputError("--channels is for a device; choose a file's channels with --pick")
    name = format_input_name(None if file == PIPE_PATH else Path(file))
    return Replay(
        read(file, samplerate=samplerate, pick=pick, carry_unpicked=carry_unpicked), name, duration
    )


@contextmanager
def _stop_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """The first signal ends the stream between two blocks; a second has its default effect."""

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

    def handle_signal(*_: object) -> None:
        stop()
        restore_handlers()

    # Under nohup the hang-up is ignored, and stays so.
    previous_handlers = {
        n: signal.getsignal(n) for n in _STOP_SIGNALS if signal.getsignal(n) != signal.SIG_IGN
    }
    for number in previous_handlers:
        signal.signal(number, handle_signal)
    try:
        yield
    finally:
        restore_handlers()
