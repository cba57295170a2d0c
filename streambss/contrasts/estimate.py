"""An estimate of the unmixing matrix with its uncertainty, and a measurement of one window."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from streambss.block import Array
from streambss.contrasts import newton
from streambss.contrasts.dependence import compute_dependence
from streambss.contrasts.representations import Detrending
from streambss.diagnostics import KINDS, MAX_SETTLED_INTERFERENCE

#: A computation in steps. Each step yields its cost, as the number of samples that it has
#: processed.
type Steps[Result] = Generator[int, None, Result]

GAUSSIAN_KIND, COLOURED_KIND = KINDS.index("gaussian"), KINDS.index("coloured")
# An output's activity is its power in a window over its long-run variance. Its source is silent
# below the first value, and has just begun above the last. Below the second, it may be mostly
# noise.
SILENT_ACTIVITY, FAINT_ACTIVITY, ONSET_ACTIVITY = 0.02, 0.25, 50.0


def run_steps[Result](steps: Steps[Result]) -> Result:
    """Run all the steps at once, and return the result."""
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        result: Result = stop.value
        return result


class Measurement(NamedTuple):
    """The statistics of some samples under a fixed `Estimate`.

    Attributes
    ----------
    sample_count : int
    derivatives : ndarray of shape (planes, outputs, outputs)
        See `newton`.
    dependence_sums : ndarray of shape (3, outputs, outputs)
        See `dependence`.
    extreme_samples : ndarray of shape (samples, channels)
        Those that lie at a tracked edge of some output.
    """

    sample_count: int
    derivatives: Array
    dependence_sums: Array
    extreme_samples: Array


@dataclass(slots=True)
class Estimate:
    """An unmixing matrix, and the statistics that are needed to update and to assess it.

    Attributes
    ----------
    unmixing : ndarray of shape (outputs, channels)
        Its outputs have about unit variance.
    derivatives, dependence_sums : ndarray
        The sums of those of every `Measurement` so far.
    variance : ndarray of shape (outputs, outputs)
        The estimated power of output j's source in output i that is due to sampling error.
    delayed_fractions : ndarray of shape (outputs,)
        The fraction of each output's power that a delayed copy of another output explains.
    kinds : ndarray of shape (outputs,)
        Indices into `diagnostics.KINDS`.
    is_dependent : ndarray of shape (outputs,)
        The outputs that are separated by their bounds, without assuming independence.
    is_tracked : ndarray of shape (outputs, 2)
        The lower and upper sides whose `extreme_samples` are kept.
    extreme_samples : ndarray of shape (samples, channels)
    sample_count : float
        The effective number of samples behind the estimate.
    bounds_sample_count : float
        Its value when the bounds were last fitted.
    detrending : int
    uses_bins : bool
        The representations in use.
    """

    unmixing: Array
    derivatives: Array
    dependence_sums: Array
    variance: Array
    delayed_fractions: Array
    kinds: Array
    is_dependent: Array
    is_tracked: Array
    extreme_samples: Array
    sample_count: float = 0.0
    bounds_sample_count: float = 0.0
    detrending: int = Detrending.NONE
    uses_bins: bool = False

    @classmethod
    def create_unknown(cls, unmixing: Array, sample_count: float = 0.0) -> Self:
        """Return an estimate with no information on the accuracy of `unmixing`."""
        count, channel_count = unmixing.shape
        return cls(
            unmixing,
            np.zeros((newton.PLANE_COUNT, count, count)),
            np.zeros((3, count, count)),
            1 - np.eye(count),
            np.zeros(count),
            np.full(count, GAUSSIAN_KIND),
            np.zeros(count, bool),
            np.zeros((count, 2), bool),
            np.zeros((0, channel_count)),
            float(sample_count),
        )

    @property
    def dependent_pairs(self) -> Array:
        return np.outer(self.is_dependent, self.is_dependent)

    def compute_dependence(self) -> Array:
        """Return the significant dependence between each pair that should be independent."""
        # A lone Gaussian output is often a source that is buried in noise, and mixed into the
        # others.
        is_gaussian = (self.kinds == GAUSSIAN_KIND) | (self.kinds == COLOURED_KIND)
        dependence = compute_dependence(self.dependence_sums, np.count_nonzero(is_gaussian) == 1)
        return np.asarray(dependence * ~self.dependent_pairs)

    def compute_interference(self) -> Array:
        """Return the estimated power of the other sources in each output, relative to its own."""
        gradient, hessian = self.derivatives[newton.UNBIASED_GRADIENT :]
        noise_bias = (
            np.maximum(gradient**2 - 9 * hessian, 0) / (hessian + 1 / MAX_SETTLED_INTERFERENCE) ** 2
        )
        total = (
            self.variance + 2 * noise_bias * ~self.dependent_pairs + 2 * self.compute_dependence()
        )
        is_gaussian = self.kinds == GAUSSIAN_KIND  # Every rotation of two such outputs is alike.
        return np.asarray(
            total.sum(axis=1) + self.delayed_fractions + is_gaussian * (is_gaussian.sum() - 1)
        )

    def find_identified(self) -> Array:
        """Return a mask of the outputs that hold one source each, other than Gaussian noise."""
        is_separated = self.compute_interference() < MAX_SETTLED_INTERFERENCE
        return np.asarray(is_separated & (self.kinds != GAUSSIAN_KIND))

    def create_empty_measurement(self) -> Measurement:
        return Measurement(
            0, 0 * self.derivatives, 0 * self.dependence_sums, self.extreme_samples[:0]
        )

    def add_statistics(self, measurement: Measurement) -> None:
        """Accumulate `measurement`, without changing the unmixing matrix."""
        self.sample_count += measurement.sample_count
        self.derivatives += measurement.derivatives
        self.dependence_sums += measurement.dependence_sums
        if len(measurement.extreme_samples):
            self.extreme_samples = np.vstack([self.extreme_samples, measurement.extreme_samples])

    def discount(self, factor: float) -> None:
        """Multiply the weight of all samples so far by `factor`."""
        self.derivatives *= factor
        self.dependence_sums *= factor
        self.sample_count *= factor
        self.bounds_sample_count *= factor
        self.extreme_samples = self.extreme_samples[
            round((1 - factor) * len(self.extreme_samples)) :
        ]

    def rescale(self, gains: Array) -> None:
        """Multiply each output by a positive gain."""
        ratios = gains / gains[:, None]
        self.unmixing = self.unmixing * gains[:, None]
        self.derivatives[[newton.HESSIAN, newton.UNBIASED_HESSIAN]] *= ratios**2
        self.derivatives[newton.UNBIASED_GRADIENT] *= ratios
        self.variance = np.minimum(self.variance / ratios**2, 1)


def compute_purities(responses: Array) -> Array:
    """Return the fraction of each output's power that is due to each source.

    `responses` holds the gains from unit-variance sources, and has shape (outputs, sources).
    """
    powers = np.square(responses)
    return np.asarray(powers / (powers.sum(axis=1, keepdims=True) + 1e-300))
