"""`streambss clean`."""

from dataclasses import replace

import click

from streambss.cli import files, options
from streambss.jobs.selection import SelectionItems, SourceSelection
from streambss.jobs.spec import Job


@click.command()
@files.output
@options.drop
@options.keep
@options.add_settings_flags(excluded=("half_life",))
@files.report
@options.events
@files.add_job_flags(has_output=True)
@files.add_worker_flags
def clean(
    job: Job,
    as_json: bool,
    drop: SelectionItems | None,
    keep: SelectionItems | None,
    jobs: int | None,
    scheduler: str | None,
) -> None:
    """Remove artefacts, sources or talkers from recordings, and keep their channels and units.

    --drop blinks,heart,mains detects each of those, and corrects it only where it occurs. Numbers
    are those that `streambss inspect` shows for the same input and settings, or for the same
    --model. Channels that --pick leaves out are copied unchanged, as are ECG and EOG channels
    unless it names them. With -o DIR (a directory, or a name with no extension), each input is a
    separate recording.
    """
    job = replace(job, fixed=True, cleaning=SourceSelection.from_arguments(drop, keep))
    files.dispatch_job(job, as_json, jobs, scheduler)
