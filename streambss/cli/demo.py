"""`streambss demo`."""

from pathlib import Path

import click

from streambss.cli.messages import escape_controls

SCENE_TITLES = {
    "instant": "Four sources mixed by a matrix",
    "room": "A conversation in a simulated room",
}


@click.command()
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default="demo-output",
    show_default=True,
    metavar="DIR",
    help="The directory for the sound files.",
)
def demo(output: Path) -> None:
    """Mix synthetic sounds, separate them, and measure the result.

    Each scene is written as a sound file and separated as `streambss separate` would with no flags.
    It needs no network and no sound card.
    """
    from streambss.cli.compiling import announce_compiling
    from streambss.jobs.demo import DURATION_SECONDS, FILE_NAMES, run_demo

    announce_compiling()
    for result in run_demo(output):
        click.echo(f"{SCENE_TITLES[result.scene]} (mixing detected: {result.mixing})")
        click.echo(f"  {'SI-SDR':<12}{'mixed':>10}{'separated':>12}")
        for name, before, after in zip(
            result.source_names, result.input_si_sdr, result.output_si_sdr, strict=True
        ):
            click.echo(f"  {name:<12}{before:>7.1f} dB{after:>9.1f} dB")
        click.echo(f"  {DURATION_SECONDS} s of sound took {result.seconds:.2f} s, once compiled.\n")
    click.echo(f"Wrote to {escape_controls(output)}: {', '.join(FILE_NAMES)}.")
    click.echo("Each channel of a separated file is one source; on headphones, the room's talkers")
    click.echo("are one in each ear.")
