"""What a detector learns about an artefact, and how it reports that there is none."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from streambss.block import Array


class NotDetectedError(Exception):
    """The evidence for an artefact is too weak. The message says why, as a clause."""


@dataclass(frozen=True, eq=False)
class ArtifactModel:
    """The parameters of one artefact. Every field is an array, a number or a string.

    Attributes
    ----------
    reason : str
        The evidence for the artefact.
    residual_fraction : float
        The fraction of its amplitude that correction leaves in the analysed samples, or NaN.
    """

    reason: str
    residual_fraction: float

    @property
    def rank(self) -> int:
        """The number of spatial dimensions that are corrected."""
        raise NotImplementedError

    def get_state(self) -> dict[str, Array]:
        return {field.name: np.array(getattr(self, field.name)) for field in fields(self)}

    @classmethod
    def from_state(cls, state: Mapping[str, Array]) -> Self:
        values: dict[str, Any] = {
            key: np.array(value) if value.ndim else value.item() for key, value in state.items()
        }
        return cls(**values)


@dataclass(frozen=True, eq=False)
class WindowModel(ArtifactModel):
    """An artefact that is estimated from a window of samples, with no other state."""

    def estimate_artifact(self, samples: Array, samplerate: float) -> Array | None:
        """Return the artefact's part of `samples`, or None if it does not occur in them.

        Both have shape (samples, channels) and no gaps. The estimate is exactly zero outside the
        artefact's intervals.
        """
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class SpatialModel(WindowModel):
    """An artefact with fixed topographies.

    Attributes
    ----------
    filters : ndarray of shape (channels, rank)
        ``samples @ filters`` are the time courses.
    topographies : ndarray of shape (rank, channels)
    channel_gains : ndarray of shape (channels,)
        The fraction of the artefact that is subtracted from each channel.
    """

    filters: Array
    topographies: Array
    channel_gains: Array

    @property
    def rank(self) -> int:
        return len(self.topographies)

    def estimate_components(self, samples: Array, samplerate: float) -> Array | None:
        """Return the artefact's time courses, as (samples, rank), or None if it does not occur."""
        raise NotImplementedError

    def estimate_artifact(self, samples: Array, samplerate: float) -> Array | None:
        components = self.estimate_components(samples, samplerate)
        return None if components is None else components @ (self.topographies * self.channel_gains)
