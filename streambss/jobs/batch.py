"""Many recordings into one output directory, each as a separate job."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from streambss.errors import InputError, StreamBSSError, wrap_file_errors
from streambss.io.checks import strip_common_directory
from streambss.io.formats import registry
from streambss.jobs.cancellation import raise_if_cancelled
from streambss.jobs.checkpoint import RESUME_ADVICE, get_checkpoint_path
from streambss.jobs.completion import CompletionRecord, get_record_path
from streambss.jobs.output import CheckpointedWriter
from streambss.jobs.remote_tasks import ClusterError, iter_completed, submit_task
from streambss.jobs.run import run_job
from streambss.jobs.spec import Job, check_fingerprint
from streambss.jobs.warning_capture import capture_thread_warnings
from streambss.report.summary import Summary

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True)
class JobOutcome:
    """How one file's job ended: with a summary, or with an error."""

    input: str
    summary: Summary | None = None
    error: str | None = None
    skipped: bool = False
    warnings: list[str] = field(default_factory=list)


def plan_jobs(template: Job, output_directory: Path) -> list[Job]:
    """Return a job for each of the template's inputs, each with a different output.

    Paths are absolute, for workers with another working directory. Inputs from different
    directories keep their paths relative to the common parent.
    """
    if "-" in template.inputs:
        raise InputError("a pipe has no name to give its output; name a file with -o")
    directories = template.report, template.turns
    if template.save_model or not all(is_directory_name(str(path)) for path in directories if path):
        raise InputError(
            "--save-model, --report FILE and --turns FILE name one file, so they take one "
            "recording; --report DIR and --turns DIR write a file for each"
        )
    template, output_directory = template.with_absolute_inputs(), output_directory.resolve()
    report_directory, turns_directory = (path and path.resolve() for path in directories)
    paths = list(dict.fromkeys(map(Path, template.inputs)))
    output_format = template.write_options.get("format")
    # The inputs that an output with each stem could replace, itself or as one of its --split files.
    inputs_by_stem = defaultdict(list)
    for path in map(Path.resolve, paths):
        for stem in (path.stem, path.stem.rpartition("-")[0]):
            inputs_by_stem[str(path.parent / stem).casefold()].append(path)
    jobs: dict[str, Job] = {}
    for path, name in zip(paths, strip_common_directory(paths), strict=True):
        input_format = registry.resolve_format(path, template.read_options.get("format"))
        default_format = registry.get_output_format(input_format)
        if output_format or default_format != input_format:
            name = _replace_extension(name, output_format or default_format)
        output = output_directory / name
        # Many file systems ignore case.
        if other := jobs.get(key := str(name).casefold()):
            raise InputError(
                f"{other.inputs[0]} and {path} would both be written to {output}; "
                "rename one, or process it separately"
            )
        jobs[key] = replace(
            template,
            inputs=(str(path),),
            output=str(output),
            protected_paths=tuple(inputs_by_stem[str(output.resolve().with_suffix("")).casefold()]),
            report=report_directory and report_directory / f"{name}.html",
            turns=turns_directory and turns_directory / f"{name}.rttm",
        )
    return list(jobs.values())


def _replace_extension(name: PurePath, extension: str) -> PurePath:
    """Like `with_suffix`, but both suffixes of a compressed table are replaced."""
    has_two_suffixes = "." in registry.resolve_format(Path(name), None)
    stem = name.with_suffix("").stem if has_two_suffixes else name.stem
    return name.with_name(f"{stem}.{extension.lstrip('.')}")


def is_directory_name(name: str) -> bool:
    """Return whether a command-line argument is a directory, or is new and has no extension."""
    path = Path(name)
    if name == "-" or (path.exists() and not path.is_dir()):
        return False
    return path.is_dir() or name.endswith(("/", os.sep)) or not path.suffix


def run_jobs(jobs: Sequence[Job], client: Client | None = None) -> Iterator[JobOutcome]:
    """Yield each outcome as its job ends, in this process or on the workers of a Dask client."""
    try:
        yield from map(try_job, jobs) if client is None else _run_on_workers(jobs, client)
    except KeyboardInterrupt as interrupt:
        if RESUME_ADVICE not in getattr(interrupt, "__notes__", ()):
            interrupt.add_note(RESUME_ADVICE)
        raise


def _run_on_workers(jobs: Sequence[Job], client: Client) -> Iterator[JobOutcome]:
    jobs_by_future = {submit_task(client, partial(try_job, job)): job for job in jobs}
    for future in iter_completed(client, jobs_by_future):
        try:
            yield future.result()
        except ClusterError:
            raise
        except Exception as error:  # For example, a file that has killed several workers.
            yield JobOutcome(jobs_by_future[future].inputs[0], error=str(error))


def try_job(job: Job) -> JobOutcome:
    """Run or skip one job, and return any error as its outcome."""
    (name,) = job.inputs
    with capture_thread_warnings() as messages:
        try:
            summary, is_skipped = _run_unless_complete(job)
        except Exception as error:
            is_expected = isinstance(error, StreamBSSError | OSError)
            return JobOutcome(name, error=str(error) if is_expected else repr(error))
    return JobOutcome(name, summary, skipped=is_skipped, warnings=messages)


def _run_unless_complete(job: Job) -> tuple[Summary, bool]:
    """Return the job's summary, and whether an earlier request had completed it."""
    if record := _find_valid_record(job):
        return record.summary, record.run_id != job.run_id
    record_path = get_record_path(job)

    def save_record(summary: Summary, writer: CheckpointedWriter) -> None:
        _create_directory(record_path.parent)
        CompletionRecord(writer.fingerprint, job.run_id, writer.sidecar_paths, summary).save(job)

    for target in (Path(str(job.output)), *job.result_paths):
        _create_directory(target.parent)
    if job.force:  # After a stop, it could describe an output that has been replaced.
        record_path.unlink(missing_ok=True)
    return run_job(job, lambda *_: raise_if_cancelled(), on_complete=save_record).summary, False


def _find_valid_record(job: Job) -> CompletionRecord | None:
    """Return the job's record if it is to be skipped. Raise if its output is from another job."""
    output, path = Path(str(job.output)), get_record_path(job)
    if not path.exists() or get_checkpoint_path(output).exists():
        return None
    # A retry within one request, after a worker has died, also resumes.
    if not (job.resume or job.run_id.encode() in path.read_bytes()):
        return None
    if (record := CompletionRecord.load(job)) is None:
        if output.exists() and not job.force:
            raise InputError(
                f"cannot resume {output}: another version of streambss wrote it; "
                "add --force to replace it, or omit its input"
            )
        return None
    if not all(Path(name).exists() for name in record.summary.written):
        return None
    fingerprint = job.compute_fingerprint(record.sidecar_paths)
    if job.force and record.fingerprint != fingerprint:
        return None
    check_fingerprint(record.fingerprint, fingerprint, output)
    return record


def _create_directory(path: Path) -> None:
    with wrap_file_errors(f"create the directory {path}"):
        path.mkdir(parents=True, exist_ok=True)
