"""`streambss inspect`."""

from dataclasses import replace

import click

from streambss.cli import files, options
from streambss.cli.messages import print_message
from streambss.jobs.spec import Job


@click.command()
@options.add_settings_flags(excluded=("half_life",))
@files.report
@files.add_job_flags(has_output=False)
def inspect(job: Job, as_json: bool) -> None:
    """Show which sources a recording holds.

    It fits the whole recording, or applies --model. `streambss clean` takes the labels shown, and
    the numbers for the same input and settings.
    """
    summary = files.run_single_job(replace(job, fixed=True), as_json)
    if summary.fixed and not as_json:
        print_message(
            "`streambss clean --drop` takes labels, and with the same flags or model, numbers."
        )
    if not (job.report or as_json):
        print_message("For traces, spectra and maps, add --report FILE.html.")
