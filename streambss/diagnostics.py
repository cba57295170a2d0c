"""What a processor reports on its outputs, estimated without ground truth."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from streambss.errors import SeparationWarning

if TYPE_CHECKING:  # The command imports this module at startup, when numpy is not needed yet.
    from streambss.block import Array

Kind = Literal["none", "gaussian", "bounded", "flat", "peaked", "skewed", "bursty", "coloured"]
KINDS: tuple[Kind, ...] = get_args(Kind)
# An output is settled if the other sources in it are estimated at less than this power (-15 dB).
MAX_SETTLED_INTERFERENCE = 0.03
# Two outputs are linked if their dependence alone gives half of that.
MIN_LINKED_DEPENDENCE = MAX_SETTLED_INTERFERENCE / 4

TOO_FEW_SAMPLES = "too few samples have been seen to separate the sources"
GAUSSIAN_SOURCES = (
    "some sources look like Gaussian noise, and two or more such sources cannot be told apart"
)
NOISE_OUTPUTS = "some outputs hold only sensor noise, as there are more channels than sources"
MIXED_OUTPUTS = "some outputs are still mixed: they are nearly Gaussian, or need more samples"
DEPENDENT_OUTPUTS = (
    "some outputs still depend on each other: there are more sources than channels, or sources "
    "share a part, or they are deep in noise"
)
DELAYED_MIXING = (
    "the channels show delayed mixing, which no matrix separates; for sound in a room, pass "
    'samplerate= or mixing="room" to separate (--mixing room)'
)
FAILED_CHANNEL = "some outputs need a channel that has failed, and no spare channel replaces it"
MODEL_MISMATCH = "the matrix does not fit all the samples: the mixing may change"
NO_FREE_OUTPUT = "there is a new source, and the earlier fit left no output for it; fit again"
NO_SIGNAL = "no signal was found: the input is empty, silent or constant"
SINGLE_SOURCE = (
    "the channels hold only one signal, as when one is copied, so there is nothing to separate"
)


@dataclass(frozen=True)
class Diagnosis:
    """The state of one output, estimated without knowledge of the sources.

    Attributes
    ----------
    live : bool
        The output carries signal. One that does not is exact zeros.
    kind : str
        The property that distinguishes its source from the others. See `KINDS`.
    settled : bool
        The output is separated, and keeps its index.
    interference : float
        The estimated power of the other sources in it, in dB relative to its own, or NaN.
    problem : str or None
        The reason why it is not separated.
    linked : tuple of int
        The outputs that it still depends on, as the several sources of one heart do on each other.
    """

    live: bool
    kind: Kind
    settled: bool
    interference: float
    problem: str | None = None
    linked: tuple[int, ...] = ()


@dataclass(frozen=True)
class Talker:
    """The source on one track of a room. Tracks and microphones are indexed from 0.

    Attributes
    ----------
    track : int
    seconds : float
        The speaking time in all output so far.
    microphone : int
        The microphone at which the talker is loudest.
    own : bool
        That microphone is the talker's close microphone.
    voice : bool
        The source has the pitch of a voice, unlike clatter or hiss.
    """

    track: int
    seconds: float
    microphone: int
    own: bool
    voice: bool = True


@dataclass(frozen=True)
class ArtifactSummary:
    """One detected artefact.

    Attributes
    ----------
    name, reason : str
        Its type, and the evidence for it.
    sources : tuple of int
        The indices of the separated sources that consist mostly of it.
    dimensions : int
        The rank of its spatial subspace.
    exact : bool
        Removing it is the same as removing `sources`.
    variance_removed : float or None
        The fraction of the input's variance that was removed with it, or None if it was kept.
    """

    name: str
    reason: str
    sources: tuple[int, ...]
    dimensions: int
    exact: bool
    variance_removed: float | None = None


@dataclass(frozen=True)
class ProcessorDiagnostics:
    """The findings of a processor. Each one sets only the fields that apply to it.

    Attributes
    ----------
    mixing : {"auto", "instant", "room"} or None
        The mixing model in use, for display. It is "auto" until that has been detected.
    is_fixed : bool
        The separator is applied without learning.
    outputs : tuple of Diagnosis
    problems : tuple of str
        Sentences on why outputs are not separated or not cleaned.
    notes : tuple of str
        Sentences on what the processor is doing.
    mixing_matrix : ndarray of shape (channels, outputs), or None
    eigenvalues : ndarray of shape (channels,), or None
        Of the input covariance, largest first.
    change_count : int
        How often the mixing matrix was replaced.
    talkers : tuple of Talker
    speaking : tuple of bool
        Whether each track holds speech at the end of the output so far.
    removed_indices : tuple of int, or None
        The sources or tracks that are subtracted from the channels, or None if nothing is cleaned.
    removed_variance : float or None
        The fraction of the input's variance that cleaning has removed.
    artifacts : tuple of ArtifactSummary
    missing_artifacts : tuple of str
        The artefacts that were requested and have not been detected.
    """

    mixing: Literal["auto", "instant", "room"] | None = None
    is_fixed: bool = False
    outputs: tuple[Diagnosis, ...] = ()
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    mixing_matrix: Array | None = None
    eigenvalues: Array | None = None
    change_count: int = 0
    talkers: tuple[Talker, ...] = ()
    speaking: tuple[bool, ...] = ()
    removed_indices: tuple[int, ...] | None = None
    removed_variance: float | None = None
    artifacts: tuple[ArtifactSummary, ...] = ()
    missing_artifacts: tuple[str, ...] = ()

    def merge_with(self, later: ProcessorDiagnostics) -> ProcessorDiagnostics:
        """Combine with those of the next processor in a chain, whose fields take precedence."""
        changes: dict[str, Any] = {
            field.name: value
            for field in fields(later)
            if (value := getattr(later, field.name)) is not field.default
        }
        changes |= {"problems": self.problems + later.problems, "notes": self.notes + later.notes}
        return replace(self, **changes)


class SeparationDiagnostics(NamedTuple):
    """The diagnosis of each output, and a sentence for each reason why some are not separated."""

    outputs: tuple[Diagnosis, ...]
    problems: list[str]


def describe_missing_sources(
    live_count: int, n_sources: object, is_starting: bool, has_extra_rank: bool
) -> list[str]:
    """Return the reasons why there are only `live_count` live outputs, if more are expected.

    `is_starting` means that no window is complete yet, and `has_extra_rank` that more directions
    carry signal than there are outputs.
    """
    if not live_count:
        return [TOO_FEW_SAMPLES if is_starting else NO_SIGNAL]
    if isinstance(n_sources, Integral) and 1 < live_count < int(n_sources):
        return [f"only {live_count} of the {n_sources} sources asked for were found"]
    return [NO_FREE_OUTPUT] if n_sources is None and has_extra_rank else []


def format_problems(reasons: Iterable[str | None]) -> list[str]:
    """Return each distinct reason as a sentence."""
    return [f"{text[0].upper()}{text[1:]}." for text in dict.fromkeys(reasons) if text]


def warn_problems(problems: Iterable[str]) -> None:
    for sentence in problems:
        warnings.warn(sentence, SeparationWarning, skip_file_prefixes=(str(Path(__file__).parent),))
