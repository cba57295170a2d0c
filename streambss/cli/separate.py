"""`streambss separate`."""

import click

from streambss.cli import files, options
from streambss.jobs.spec import Job


@click.command()
@files.output
@options.add_settings_flags()
@click.option(
    "--fixed",
    is_flag=True,
    help="One separator for the whole recording: fitted first, or --model's.",
)
@files.report
@files.add_job_flags(has_output=True)
@files.add_worker_flags
def separate(job: Job, as_json: bool, jobs: int | None, scheduler: str | None) -> None:
    """Separate recordings into their sources.

    With -o FILE, the inputs are one recording: an audio file, EDF, table or .npy, "-" for a pipe,
    or several mono files or pictures. With -o DIR (a directory, or a name with no extension), each
    input is a separate recording. With --model and no --fixed, learning continues from the model.
    """
    files.dispatch_job(job, as_json, jobs, scheduler)
