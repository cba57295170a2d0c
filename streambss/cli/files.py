"""What `separate`, `inspect` and `clean` share: the flags for files, and running their jobs."""

import json
from collections.abc import Callable
from dataclasses import asdict, fields, replace
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from streambss.cli import options
from streambss.cli.messages import print_message, print_summary, translate_error
from streambss.cli.progress import show_progress
from streambss.errors import InputError
from streambss.jobs.spec import Job
from streambss.report.summary import Summary
from streambss.report.text import describe_cleaning, describe_recording

if TYPE_CHECKING:
    from streambss.jobs.fitting import Mapper

_READ_FLAGS = (
    click.argument("inputs", metavar="INPUT...", nargs=-1, required=True),
    options.pick,
    click.option(
        "--samplerate",
        type=options.parse_positive,
        metavar="HZ",
        help="The input's rate, where it has none or a wrong one.",
    ),
    click.option("--start", type=float, metavar="S", help="Skip the first S seconds of the input."),
    click.option(
        "--duration", type=options.parse_positive, metavar="S", help="Read only S seconds."
    ),
    click.option(
        "--input-format",
        metavar="EXT",
        help="Read as this format, such as csv or raw.  [pipe: wav]",
    ),
    click.option(
        "--channels", type=click.IntRange(min=1), metavar="N", help="Channels of raw input."
    ),
    click.option(
        "--input-subtype", metavar="TYPE", help="Samples of raw input, as PCM_16.  [default: FLOAT]"
    ),
    click.option("--variable", metavar="NAME[,NAME...]", help="The variable of a MATLAB file."),
    click.option(
        "--orientation",
        type=click.Choice(["samples-by-channels", "channels-by-samples"]),
        help="The shape of a MATLAB matrix, where it is ambiguous.",
    ),
    click.option("--stream", metavar="NAME|ID", help="The stream of an XDF file."),
)
# The parameters of `read`, and the flags that set them.
_READ_PARAMETERS = {
    "pick": "pick",
    "samplerate": "samplerate",
    "channels": "channels",
    "format": "input_format",
    "subtype": "input_subtype",
    "variable": "variable",
    "orientation": "orientation",
    "stream": "stream",
}
_WRITE_FLAGS = (
    click.option("--format", metavar="EXT", help="Write this format, whatever the output's name."),
    click.option("--subtype", metavar="TYPE", help="Samples of audio or raw output, as PCM_24."),
    click.option("--split", is_flag=True, help="One file for each output: out-1.wav, out-2.wav..."),
    click.option("--resume", is_flag=True, help="Continue an interrupted job."),
)
_WRITE_PARAMETERS = ("format", "subtype", "split")

output = click.option(
    "-o", "--output", required=True, metavar="FILE|DIR", help='A file, "-", or a directory.'
)
report = click.option(
    "--report",
    type=click.Path(path_type=Path),
    metavar="FILE.html|DIR",
    help="Write a report; with -o DIR, one for each recording in a directory.",
)


def add_worker_flags(command: options.Command) -> options.Command:
    scheduler = click.option(
        "--scheduler", metavar="ADDRESS", help="Use the workers of this Dask scheduler."
    )
    jobs = click.option(
        "--jobs", type=click.IntRange(min=1), metavar="N", help="Use N worker processes."
    )
    return jobs(scheduler(command))


def add_job_flags(*, has_output: bool) -> Callable[[options.Command], options.Command]:
    """Add the flags for reading and writing. The command receives them as one argument, `job`."""
    write_flags, write_parameters = (_WRITE_FLAGS, _WRITE_PARAMETERS) if has_output else ((), ())

    def decorate_command(command: options.Command) -> options.Command:
        @wraps(command)
        def invoke_with_job(**arguments: Any) -> Any:
            job = Job(
                read_options={name: arguments.pop(flag) for name, flag in _READ_PARAMETERS.items()},
                write_options={name: arguments.pop(name) for name in write_parameters},
                **{
                    each.name: arguments.pop(each.name)
                    for each in fields(Job)
                    if each.name in arguments
                },
            )
            if arguments["as_json"] and job.output == "-":
                raise InputError("--json and -o - would share standard output; omit one")
            return command(job=job, **arguments)

        result_flags = (options.turns, options.save_model, options.force, options.as_json)
        for add_flag in reversed((*_READ_FLAGS, *write_flags, *result_flags)):
            add_flag(invoke_with_job)
        return invoke_with_job

    return decorate_command


def run_single_job(job: Job, as_json: bool, mapper: Mapper = map) -> Summary:
    from streambss.jobs.run import run_job

    with show_progress() as progress:
        summary = run_job(job, progress, mapper).summary
    if as_json:
        click.echo(json.dumps(asdict(summary)))
    else:
        print_summary(summary)
    return summary


def dispatch_job(job: Job, as_json: bool, worker_count: int | None, scheduler: str | None) -> None:
    """Run the job on one recording, or on each of its inputs if its output is a directory."""
    from streambss.jobs.batch import is_directory_name
    from streambss.jobs.cluster import connect_client, map_ordered

    output = str(job.output)
    if worker_count and scheduler:
        raise InputError("give --jobs for local workers, or --scheduler for a cluster, not both")
    if is_directory_name(output):
        return _run_batch(job, Path(output), as_json, worker_count, scheduler)
    if (scheduler or (worker_count or 1) > 1) and not job.fixed:
        raise InputError(
            "workers share many recordings (-o DIR), or one with --fixed; "
            "a stream is separated in order, so omit --jobs and --scheduler"
        )
    with connect_client(worker_count, scheduler) as client:
        if client:
            run_single_job(job.with_absolute_inputs(), as_json, partial(map_ordered, client))
        else:
            run_single_job(job, as_json)


def _locate_events_file(job: Job, output_directory: Path) -> Job:
    """Return a job of a batch with its own file in the directory that --events names."""
    from streambss.jobs.batch import is_directory_name

    if not job.events:
        return job
    if not is_directory_name(str(job.events)):
        raise InputError("--events FILE takes one recording; --events DIR writes a file for each")
    name = Path(str(job.output)).relative_to(output_directory.resolve())
    return replace(job, events=job.events.resolve() / f"{name}.tsv")


def _run_batch(
    template: Job,
    output_directory: Path,
    as_json: bool,
    worker_count: int | None,
    scheduler: str | None,
) -> None:
    from streambss.jobs.batch import plan_jobs, run_jobs
    from streambss.jobs.cluster import connect_client

    jobs, failure_count = plan_jobs(template, output_directory), 0
    jobs = [_locate_events_file(job, output_directory) for job in jobs]
    worker_count = min(worker_count or 1, len(jobs))
    with connect_client(worker_count, scheduler) as client, show_progress() as progress:
        progress("Files", 0, len(jobs))
        for done_count, outcome in enumerate(run_jobs(jobs, client), 1):
            progress("Files", done_count, len(jobs))
            outcome = replace(outcome, error=outcome.error and translate_error(outcome.error))
            if as_json:
                click.echo(json.dumps(asdict(outcome)))
            for warning in outcome.warnings:
                print_message(f"Warning: {warning}")
            if (summary := outcome.summary) is None:
                failure_count += 1
                print_message(f"Failed {outcome.input}: {outcome.error}")
            elif outcome.skipped:
                print_message(f"Skipped {outcome.input}: finished earlier.")
            elif not as_json:
                # The sources that stay in a cleaned recording need not have been separated.
                lines = describe_recording(summary) + (
                    describe_cleaning(summary) or summary.problems
                )
                print_message(f"Wrote {', '.join(summary.written)}: {' '.join(lines)}")
    if failure_count:
        message = f"{failure_count} of {len(jobs)} files failed"
        if failure_count == len(jobs) > 1:
            message += "; if they are the channels of one recording, name a file with -o"
        raise InputError(message)
