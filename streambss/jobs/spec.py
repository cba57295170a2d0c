"""The specification of one job on one recording, as plain values that can be sent to a worker."""

import math
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from streambss.errors import InputError
from streambss.jobs.selection import SourceSelection
from streambss.jobs.settings import Settings


@dataclass(frozen=True)
class Job:
    """What to read, how to separate it, and what to write.

    Attributes
    ----------
    inputs : tuple of str
        The files of one recording, or "-".
    output : str or None
        A file, "-", or None to write no samples.
    read_options, write_options : dict
        Further arguments of `read` and of `Writer`.
    start, duration : float or None
        The range of the recording to process, in seconds. None is from the start, or to the end.
    fixed : bool
        Apply one separator to all samples: the model, or one fitted to the whole recording.
    cleaning : SourceSelection or None
        What to remove. If set, the output is the channels rather than the sources.
    report, save_model, turns, events : Path or None
        Files to write at the end.
    protected_paths : tuple of Path
        Other files that no output may replace.
    in_memory : pandas.DataFrame, mne.io.Raw, mne.Epochs or None
        Read in place of `inputs`.
    run_id : str
        Identifies this request, so that a retry continues from the first attempt's checkpoint.
    """

    inputs: tuple[str, ...]
    output: str | None = None
    settings: Settings = field(default_factory=Settings)
    read_options: dict[str, Any] = field(default_factory=dict)
    write_options: dict[str, Any] = field(default_factory=dict)
    start: float | None = None
    duration: float | None = None
    fixed: bool = False
    cleaning: SourceSelection | None = None
    report: Path | None = None
    save_model: Path | None = None
    turns: Path | None = None
    events: Path | None = None
    force: bool = False
    resume: bool = False
    protected_paths: tuple[Path, ...] = ()
    in_memory: Any = None
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        if Path("-") in (self.report, self.events, self.save_model):
            raise InputError('--report, --events and --save-model each take a file, not "-"')
        if self.resume and self.in_memory is not None:
            raise InputError(
                "resume=True needs a file: an object may have changed since the first call"
            )
        if not 0 <= (self.start or 0) < math.inf:
            raise InputError(f"start is {self.start!r}; expected 0 or more seconds")
        if self.duration is not None and not 0 < self.duration < math.inf:
            raise InputError(f"duration is {self.duration!r}; expected more than 0 seconds")
        # --turns implies a room, unless another flag determines the mixing.
        if self.turns and self.settings == Settings(self.settings.n_sources):
            object.__setattr__(self, "settings", replace(self.settings, mixing="room"))

    @property
    def result_paths(self) -> list[Path]:
        """The files that are written after the output."""
        return [path for path in (self.save_model, self.turns, self.events, self.report) if path]

    @property
    def recording_name(self) -> str:
        """The name in an RTTM file, which scoring tools match against their reference's."""
        names = (*(self.inputs if len(self.inputs) == 1 else ()), str(self.turns))
        return next((Path(name).stem for name in names if name != "-"), "live")

    @property
    def input_paths(self) -> list[Path]:
        model_paths = [self.settings.model] if self.settings.model else []
        return [*(Path(name) for name in self.inputs if name != "-"), *model_paths]

    def with_absolute_inputs(self) -> Job:
        """Return the same job for a worker, which may have another working directory."""
        inputs = tuple(name if name == "-" else _resolve_parent(name) for name in self.inputs)
        model = self.settings.model and self.settings.model.absolute()
        return replace(self, inputs=inputs, settings=replace(self.settings, model=model))

    def compute_fingerprint(self, sidecar_paths: Iterable[Path]) -> dict[str, Any]:
        """Return all that determines the output, as JSON, keyed by the names that errors use.

        `sidecar_paths` are files that the inputs refer to, as a BrainVision header does.
        """
        options = {**vars(self.settings), **self.write_options, "fixed": self.fixed}
        options |= {"model": bool(self.settings.model), "report": bool(self.report)}
        options |= {"turns": bool(self.turns), "start": self.start, "duration": self.duration}
        options |= {"events": bool(self.events)}
        if self.cleaning:  # It decides whether the sources are fitted.
            options["save_model"] = bool(self.save_model)
        paths = (*self.input_paths, *sidecar_paths)
        return {
            "the version of streambss": version("streambss"),
            "the input or the model": [get_file_signature(path) for path in paths],
            "--pick or the input's format": repr(sorted(self.read_options.items())),
            "--drop or --keep": repr(self.cleaning),
            **{_format_flag(name): repr(value) for name, value in options.items()},
        }


def _resolve_parent(name: str) -> str:
    """Return an absolute path without "..", which keeps the file's name even if it is a link."""
    return str(Path(name).parent.resolve() / Path(name).name)


def _format_flag(option_name: str) -> str:
    return "--" + option_name.removeprefix("n_").replace("_", "-")


def get_file_signature(path: Path) -> list[int]:
    """Return values that change when the file does. Unlike mtime, ctime cannot be set back."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def check_fingerprint(previous: dict[str, Any], current: dict[str, Any], output: object) -> None:
    """Raise an `InputError` unless two results of `Job.compute_fingerprint` are equal."""
    if changed := [name for name in current if previous.get(name) != current[name]]:
        raise InputError(
            f"cannot resume {output}: since it was started, there is a change in "
            f"{', '.join(changed)}; to start again, omit --resume"
        )
