"""The file from which an interrupted job resumes: arrays and JSON, beside its output."""

import hashlib
import json
import os
import zipfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from streambss._util.atomic import open_atomic
from streambss.block import Array
from streambss.errors import FileError

# Every release reads the version that wrote a checkpoint from this entry, so its name is fixed.
METADATA_KEY = "facts"
RESUME_ADVICE = "to continue, run the same command with --resume"


def get_checkpoint_path(output: str | Path) -> Path:
    return Path(f"{output}.checkpoint")


def digest_path(path: Path) -> str:
    """Identify `path` without disclosing it to those who can read the output's directory."""
    return hashlib.sha256(os.fsencode(path.resolve())).hexdigest()


class CheckpointVersionError(FileError):
    """The checkpoint holds the internal state of another version."""


@dataclass(frozen=True)
class Checkpoint:
    """A job's state between two blocks.

    Attributes
    ----------
    fingerprint, run_id
        Those of the `Job`.
    content, writer_position
        The `Writer`'s kind, and the value of its `checkpoint`, which is None in the analysis pass.
    state : dict of str to ndarray
        The state of the `JobRunner`.
    result_digests : list of str or None
        Set only in the final checkpoint, which precedes the first rename: `digest_path` of each of
        the job's result files.
    """

    fingerprint: dict[str, Any]
    run_id: str
    content: str
    writer_position: dict[str, Any] | None
    state: dict[str, Array]
    result_digests: list[str] | None = None

    @property
    def is_final(self) -> bool:
        """Whether all samples are written, so that some of the job's files may be published."""
        return self.result_digests is not None

    def owns_result(self, path: Path) -> bool:
        """Return whether the job may have published the model, turns or report at `path`."""
        return digest_path(path) in (self.result_digests or ())

    def save(self, path: Path) -> None:
        metadata = {**vars(self), "state": None, "version": version("streambss")}
        entries: dict[str, Any] = {METADATA_KEY: json.dumps(metadata), **self.state}
        with open_atomic(path) as file:
            np.savez(file, **entries)

    @classmethod
    def load(cls, path: Path) -> Checkpoint:
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():
                    raise ValueError("a checksum is wrong")
            with np.load(path, allow_pickle=False) as arrays:
                metadata = json.loads(arrays[METADATA_KEY].item())
                if metadata.pop("version") != version("streambss"):
                    raise CheckpointVersionError(f"{path} is from another version of streambss")
                state = {key: arrays[key] for key in arrays if key != METADATA_KEY}
            return cls(**{**metadata, "state": state})
        except CheckpointVersionError:
            raise
        except Exception as error:  # zipfile and numpy raise many types for corrupt files.
            raise FileError(
                f"cannot resume: {path} is damaged; to start again, omit --resume"
            ) from error
