"""The public description of a detected artefact."""

from dataclasses import dataclass, field

from streambss.artifacts.events import ArtifactEvent
from streambss.diagnostics import ArtifactSummary


@dataclass(frozen=True)
class Artifact(ArtifactSummary):
    """One detected artefact, and what its correction changes.

    Attributes
    ----------
    name, reason : str
        Its type, and the evidence for it.
    sources : tuple of int
        The indices of the separated sources that consist mostly of it.
    dimensions : int
        The number of spatial dimensions in which it is corrected.
    exact : bool
        Removing it is the same as removing `sources`. That is False for a named artefact, which
        is corrected only in its own intervals and band.
    variance_removed : float or None
        The fraction of the channels' variance that is removed with it.
    residual_fraction : float or None
        The fraction of its amplitude that remains, measured on the analysed excerpt.
    event_count, corrected_samples : int
        The number of corrected intervals, and their total length.
    most_changed_channel : str or None
        The channel in which the correction is largest, relative to the channel's variance.
    events : tuple of ArtifactEvent
        Each corrected interval.
    """

    residual_fraction: float | None = None
    event_count: int = 0
    corrected_samples: int = 0
    most_changed_channel: str | None = None
    events: tuple[ArtifactEvent, ...] = field(default=(), repr=False)
