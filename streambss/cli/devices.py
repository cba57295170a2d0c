"""`streambss devices`."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stderr

import click

from streambss.cli.messages import print_table


@click.command()
@click.option("--lsl", is_flag=True, help="Search the local network for LSL streams instead.")
def devices(lsl: bool) -> None:
    """List the sound devices that live can use."""
    if lsl:
        _list_streams()
    else:
        _list_sound_devices()


def _list_sound_devices() -> None:
    from streambss.io.devices import portaudio

    inputs, outputs = portaudio.list_devices("input"), portaudio.list_devices("output")
    for title, listed_devices in [
        ("Inputs (--device)", inputs),
        ("Outputs (--output-device)", outputs),
    ]:
        rows = [
            (
                f"{device.index}{' *' * device.is_default}",
                device.name,
                f"{device.max_channels}{' ?' * device.is_virtual}",
                f"{device.default_samplerate:g}",
                device.host_api,
            )
            for device in listed_devices
        ]
        _print_listing(title, ("Number", "Name", "Channels", "Rate", "Interface"), rows)
    if inputs or outputs:
        click.echo("* the default")
    if any(device.is_virtual for device in inputs):
        click.echo("? perhaps a sound server's claim: live takes 2 unless you give --channels")
    if all(device.max_channels < 2 for device in inputs):
        click.echo("No input has 2 channels. Try a file: streambss live --input FILE")


def _list_streams() -> None:
    from streambss.io.devices.lsl import resolve_streams

    rows = [
        (
            info.name(),
            info.type(),
            str(info.channel_count()),
            f"{info.nominal_srate():g}",
            info.source_id(),
            info.hostname(),
        )
        for info in resolve_streams()
    ]
    headings = ("Name", "Type", "Channels", "Rate", "Source id", "Host")
    _print_listing("LSL streams (--lsl-in)", headings, sorted(rows))


def _print_listing(title: str, headings: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> None:
    click.echo(f"{title}:{'' if rows else ' none'}")
    if rows:
        with redirect_stderr(sys.stdout):  # This table is the command's output.
            print_table(headings, rows)
