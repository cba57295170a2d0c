"""Completion records, with which `--resume` tells a batch's finished outputs from stale ones."""

import json
import os
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from streambss._util.atomic import open_atomic
from streambss.errors import wrap_file_errors
from streambss.jobs.spec import Job
from streambss.report.summary import Summary

# A subdirectory beside the outputs, with one record for each.
RECORD_DIRECTORY_NAME = ".streambss"


def get_record_path(job: Job) -> Path:
    output = Path(str(job.output))
    return output.parent / RECORD_DIRECTORY_NAME / f"{output.name}.json"


@dataclass(frozen=True)
class CompletionRecord:
    """What a finished job read and wrote. Its file holds no absolute path.

    Attributes
    ----------
    fingerprint, run_id
        Those of the `Job`.
    sidecar_paths : tuple of Path
        All the files that the recording was read from.
    """

    fingerprint: dict[str, Any]
    run_id: str
    sidecar_paths: tuple[Path, ...]
    summary: Summary

    def save(self, job: Job) -> None:
        input_directory = Path(job.inputs[0]).parent
        # The paths of the result files are not stored: each request gives them.
        outputs = [path for path in map(Path, self.summary.written) if path not in job.result_paths]
        values = {
            "version": version("streambss"),
            "fingerprint": self.fingerprint,
            "run_id": self.run_id,
            "sidecars": [os.path.relpath(path, input_directory) for path in self.sidecar_paths],
            "summary": asdict(replace(self.summary, written=[path.name for path in outputs])),
        }
        with open_atomic(get_record_path(job)) as file:
            file.write(json.dumps(values).encode())

    @classmethod
    def load(cls, job: Job) -> CompletionRecord | None:
        """Return the record of the job's output, or None if another version wrote it."""
        path, input_directory = get_record_path(job), Path(job.inputs[0]).parent
        malformed_errors = (ValueError, LookupError, TypeError, AttributeError)
        with wrap_file_errors(f"read the completion record {path}", *malformed_errors):
            values = json.loads(path.read_bytes())
            if values.get("version") != version("streambss"):
                return None
            summary = Summary.from_json(values["summary"])
            outputs = map(Path(str(job.output)).with_name, summary.written)
            return cls(
                dict(values["fingerprint"]),
                values["run_id"],
                tuple(input_directory / name for name in values["sidecars"]),
                replace(summary, written=list(map(str, (*outputs, *job.result_paths)))),
            )
