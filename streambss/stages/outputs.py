"""The current outputs: an estimate, with each output's index, gain and level."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from streambss._kernels.jit import jit_kernel
from streambss._util.linalg import compute_output_variances
from streambss.block import Array
from streambss.contrasts.estimate import (
    GAUSSIAN_KIND,
    ONSET_ACTIVITY,
    SILENT_ACTIVITY,
    Estimate,
    compute_purities,
)
from streambss.contrasts.representations import split_segments
from streambss.diagnostics import MAX_SETTLED_INTERFERENCE
from streambss.stages.permutation import Matching, assign_indices, match_columns
from streambss.stages.solver import Solution
from streambss.stages.windows import MAX_WINDOW_SAMPLES, Window

# An identified output has a known source once it has been active for this many samples.
MIN_KNOWN_SAMPLES = 4096
# A varying gain is distortion. After this many samples, it is constant while the variance is within
# this factor of 1.
GAIN_LOCK_SAMPLES, GAIN_TOLERANCE = 32768, 1.2
# A solution improves on a matrix in which one of its sources has more interference than this.
MIN_IMPROVEMENT = 0.01
# An output is weak if it has less than this fraction of the variance of every channel.
MAX_WEAK_FRACTION = 0.05
# A Gaussian output below this fraction (-33 dB) is too weak to hide a usable source.
MAX_DITHER_FRACTION = 5e-4
# Beside a single source, a weak output whose log power has this correlation with the source's is
# the noise of a codec.
MIN_CODEC_CORRELATION = 0.5


def find_residual_outputs(solution: Solution) -> Array:
    """Return a mask of the outputs that are dither, hiss or codec noise beside a single source.

    It is all False if there are several sources.
    """
    estimate, fractions = solution.estimate, compute_purities(solution.mixing)
    is_weak, is_gaussian = (
        fractions.max(axis=0, initial=0) < MAX_WEAK_FRACTION,
        estimate.kinds == GAUSSIAN_KIND,
    )
    # The hiss of a dead channel reaches no other channel, and shares its own with no source.
    is_hiss = is_gaussian & (
        np.abs(fractions.sum(axis=0) - 1) + 1 - fractions.max(axis=0, initial=0)
        < MAX_WEAK_FRACTION / 4
    )
    is_strong = ~(is_weak | is_hiss)
    if is_strong.sum() != 1 or estimate.kinds[is_strong] == GAUSSIAN_KIND:
        return np.zeros(len(is_weak), bool)
    is_residual = is_hiss | (is_gaussian & (fractions.max(axis=0) < MAX_DITHER_FRACTION))
    if solution.window.length >= MIN_KNOWN_SAMPLES and len(is_weak) > 1:
        levels = np.log(
            split_segments(estimate.unmixing @ solution.window.samples).var(axis=2) + 1e-30
        )
        levels -= levels.mean(axis=1, keepdims=True)
        levels /= np.linalg.norm(levels, axis=1, keepdims=True) + 1e-30
        is_residual |= is_weak & (levels @ levels[is_strong][0] > MIN_CODEC_CORRELATION)
    return np.asarray(is_residual & (is_residual | is_strong).all())


def find_mixed_sources(solution: Solution, unmixing: Array) -> Array:
    """Return a mask of the identified sources of `solution` that `unmixing` leaves mixed."""
    is_identified = solution.estimate.find_identified()
    purities = compute_purities(unmixing @ solution.mixing[:, is_identified]).max(axis=0, initial=0)
    tolerances = MIN_IMPROVEMENT + 9 * solution.estimate.compute_interference()[is_identified]
    return np.asarray(purities * (1 + tolerances) < 1)


@jit_kernel
def _update_levels(
    variances: Array, active_counts: Array, gains: Array, activities: Array, length: int
) -> bool:
    """Average in the active outputs' powers. Return True if a variance is now far from 1."""
    is_far = False
    for i in range(len(gains)):
        if activities[i] > SILENT_ACTIVITY:
            active_counts[i] += length
            variances[i] *= 1 + (activities[i] - 1) * length / active_counts[i]
            tolerance = GAIN_TOLERANCE if active_counts[i] > GAIN_LOCK_SAMPLES else 1.0
            emitted = variances[i] * gains[i] ** 2
            gains[i] *= np.sqrt(min(max(emitted, 1 / tolerance), tolerance) / emitted)
        is_far |= not 0.5 < variances[i] < 2
    return is_far


@dataclass(slots=True)
class Outputs:
    """The outputs of an estimate. Each array has one entry for each of the estimate's rows.

    Attributes
    ----------
    estimate : Estimate
    mixing : ndarray of shape (channels, outputs)
        Spans the sources' columns.
    indices : ndarray
        The column of the stream in which each is emitted.
    is_live : ndarray
        False for residual noise, which is emitted as zeros.
    gains : ndarray
        The signed factors from the estimate's outputs to the emitted ones.
    variances, active_counts : ndarray
        The long-run variance of the estimate's outputs without pauses, and the samples behind it.
    """

    estimate: Estimate
    mixing: Array
    indices: Array
    is_live: Array
    gains: Array
    variances: Array
    active_counts: Array

    @classmethod
    def create_unit(cls, estimate: Estimate, mixing: Array, indices: Array) -> Self:
        """Return outputs of unit gain, for an estimate whose outputs have unit variance."""
        ones = np.ones(len(indices))
        return cls(
            estimate, mixing, indices, ones > 0, ones, ones.copy(), ones * estimate.sample_count
        )

    def compute_matrix(self, width: int) -> Array:
        """Return the matrix to apply, with zeros in the rows that have no source."""
        matrix = np.zeros((width, self.estimate.unmixing.shape[1]))
        matrix[self.indices] = (self.gains * self.is_live)[:, None] * self.estimate.unmixing
        return matrix

    def compute_columns(self) -> Array:
        """Return the mixing matrix of the estimate as it is now."""
        return np.asarray(self.mixing @ np.linalg.pinv(self.estimate.unmixing @ self.mixing))

    def find_known(self) -> Array:
        """Return a mask of the outputs whose sources must keep their index."""
        return np.asarray(
            self.estimate.find_identified() & (self.active_counts >= MIN_KNOWN_SAMPLES)
        )

    def has_lost_channel(self, window: Window) -> bool:
        """Return True if a channel that mixes several known sources is constant in `window`."""
        if (is_varying := window.covariance.diagonal() > 0).all():
            return False
        fractions = compute_purities(self.mixing[~is_varying][:, self.find_known()])
        return bool(
            (
                fractions.sum(axis=1) - fractions.max(axis=1, initial=0) > MAX_SETTLED_INTERFERENCE
            ).any()
        )

    def measure_activities(self, window: Window, centre: Array) -> tuple[Array, Array]:
        """Return each output's power in `window` about its own mean, and about `centre`.

        Both are relative to the output's long-run variance.
        """
        unmixing = self.estimate.unmixing
        powers = compute_output_variances(unmixing, window.covariance) / self.variances
        return powers, powers + unmixing.dot(window.mean - centre) ** 2 / self.variances

    def update_levels(self, activities: Array, length: int) -> None:
        if _update_levels(self.variances, self.active_counts, self.gains, activities, length):
            self.estimate.rescale(scales := self.variances**-0.5)
            self.gains, self.variances = self.gains / scales, np.ones(len(scales))

    def match_solution(self, solution: Solution, basis: Array) -> Matching:
        return match_columns(self.compute_columns(), solution.mixing, basis)

    def count_lost_sources(self, solution: Solution, basis: Array) -> int:
        """Return the number of known sources that `solution` does not have."""
        known = self.compute_columns()[:, self.find_known()]
        return int(
            known.shape[1] - match_columns(known, solution.mixing, basis).is_same_source.sum()
        )

    def is_improved_by(self, solution: Solution) -> bool:
        """Return True if `solution` has a source that is mixed, or far too loud, here."""
        responses = self.estimate.unmixing @ solution.mixing[:, solution.estimate.find_identified()]
        has_onset = (responses**2 > ONSET_ACTIVITY * self.variances[:, None]).any()
        return bool(has_onset or find_mixed_sources(solution, self.estimate.unmixing).any())

    def create_successor(self, solution: Solution, basis: Array, width: int) -> Self:
        """Return the outputs of `solution`, each with the index, sign and gain of its source here.

        `basis` whitens the stream.
        """
        estimate, window = solution.estimate, solution.window
        old_indices, cosines = matching = self.match_solution(solution, basis)
        indices = assign_indices(np.append(self.indices, -1)[old_indices], width)
        successor = self.create_unit(estimate, solution.mixing, indices)
        successor.is_live = ~find_residual_outputs(solution)
        # Pauses do not count in the variance.
        part_count = max(window.length // MAX_WINDOW_SAMPLES, 1)
        parts = np.array_split(estimate.unmixing @ window.samples, part_count, axis=1)
        powers = np.array([np.vecdot(part, part) / part.shape[1] for part in parts])
        is_active = powers >= np.minimum(SILENT_ACTIVITY, powers.max(axis=0))
        successor.variances = powers.mean(axis=0, where=is_active) + 1e-30
        successor.active_counts = is_active.mean(axis=0) * window.length
        successor.gains = np.copysign(
            successor.variances**-0.5, cosines * np.append(self.gains, 1)[old_indices]
        )
        responses = estimate.unmixing @ self.compute_columns()
        # A source keeps its gain even if a new one has just made its output unsettled.
        has_source = self.estimate.kinds != GAUSSIAN_KIND
        for row in np.flatnonzero(matching.is_same_source).tolist():
            old, response = old_indices[row], responses[row, old_indices[row]]
            variance = self.variances[old] * response**2
            if (
                has_source[old]
                and self.active_counts[old] > GAIN_LOCK_SAMPLES
                and successor.variances[row] < ONSET_ACTIVITY * variance
            ):
                successor.variances[row], successor.gains[row] = (
                    variance,
                    self.gains[old] / response,
                )
                successor.active_counts[row] = self.active_counts[old]
        return successor
