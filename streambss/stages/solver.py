"""Solving on a batch of samples, at once or spread over the calls of a stream."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from streambss._util.linalg import compute_mixing, whiten_unmixing
from streambss.block import Array
from streambss.contrasts.choices import CONTRASTS
from streambss.contrasts.estimate import Estimate, Steps
from streambss.stages.imputation import MIN_STUCK_SAMPLES, ChannelPredictor, StuckChannelDetector
from streambss.stages.whitener import Whitener
from streambss.stages.windows import MAX_REDUNDANT_RESIDUAL, Window

# After a solver step, the stream advances by the first number of samples, plus the step's cost over
# the second. For 8 channels at 48 kHz, a solve then takes under half of real time.
STEP_INTERVAL_SAMPLES, STEP_COST_DIVISOR = 8, 256
# Beyond this many steps the interval shrinks, since a long solve delays one on more samples.
TYPICAL_STEP_COUNT = 40
# A channel is excluded if its stuck values multiply its prediction error by this.
MIN_STUCK_ERROR_RATIO = 4


def find_failed_channels(window: Window) -> Array:
    """Return a mask of the redundant channels that are stuck at wrong values in `window`."""
    is_failed, rows = np.zeros(len(window.samples), bool), window.samples.T
    is_stuck = StuckChannelDetector(len(is_failed)).find_stuck_samples(rows)
    if is_stuck is None:
        return is_failed
    is_stuck &= window.covariance.diagonal() > 0
    # A run is marked only once it is long enough.
    is_intact = (
        np.convolve(is_stuck.any(axis=1), np.ones(MIN_STUCK_SAMPLES))[MIN_STUCK_SAMPLES - 1 :] == 0
    )
    if is_stuck.any() and is_intact.sum() > 4 * len(is_failed):
        is_failed = is_stuck.any(axis=0)
        intact, overall = (
            ChannelPredictor(window.mean, covariance).compute_weights(is_failed)[1]
            for covariance in (np.cov(rows[is_intact].T), window.covariance)
        )
        is_failed[is_failed] = (intact < MAX_REDUNDANT_RESIDUAL) & (
            overall > MIN_STUCK_ERROR_RATIO * intact
        )
    return is_failed


def compute_start(
    whitener: Whitener,
    window: Window,
    covariance: Array,
    is_failed: Array,
    previous: Array | None = None,
) -> Array:
    """Return the rows that a solver starts from.

    They whiten `window` within the signal subspace of `covariance`, without the failed channels,
    and are as near as possible to the outputs of the matrix `previous`.
    """
    basis, _ = whitener.compute_basis(
        covariance * np.outer(~is_failed, ~is_failed), window.unfiltered_mean, window.length
    )
    if not len(basis):
        return basis
    basis = whiten_unmixing(basis, window.covariance)
    std = np.sqrt(window.covariance.diagonal())
    # Where `previous` has no row, the standardized channels are the target.
    overlap = (
        1e-3
        * (window.covariance @ basis.T / (std[:, None] + 1e-300))[
            np.argsort(std == 0, kind="stable")[: len(basis)]
        ]
    )
    if previous is not None:
        rows = previous[: len(basis)] @ window.covariance @ basis.T
        overlap[: len(rows)] += rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-300)
    left, _, right = np.linalg.svd(overlap)
    return np.asarray(left @ right @ basis)


class Solution(NamedTuple):
    """An estimate, its sources' columns of the mixing matrix, and the samples that it rests on."""

    estimate: Estimate
    mixing: Array
    window: Window


def solve_window(contrast: str, window: Window, start: Array) -> Steps[Solution]:
    estimate = yield from CONTRASTS[contrast].solve(window.samples, window.mean, start)
    return Solution(estimate, compute_mixing(estimate.unmixing, window.covariance), window)


class SolverJob:
    """A solve whose steps are due at fixed sample counts, so that no call of a stream stalls.

    Attributes
    ----------
    samples : ndarray of shape (channels, samples)
    start : ndarray of shape (outputs, channels)
    step_count : int
        The steps so far. A job that has been copied or stored repeats them when it resumes.
    due_index : int
        The sample count at which the next step is due.
    """

    def __init__(self, samples: Array, start: Array, due_index: int, step_count: int = 0) -> None:
        self.samples, self.start, self.due_index, self.step_count = (
            samples,
            start,
            due_index,
            step_count,
        )
        self._steps: Iterator[int | Solution] | None = None

    def __reduce__(self) -> tuple[type, tuple[Array, Array, int, int]]:
        return SolverJob, (self.samples, self.start, self.due_index, self.step_count)

    def _iter_steps(self, contrast: str) -> Iterator[int | Solution]:
        yield (yield from solve_window(contrast, Window(self.samples.copy()), self.start))

    def run_step(self, contrast: str) -> Solution | None:
        """Run the next step, and return the solution if that was the last."""
        self._steps = self._steps or islice(self._iter_steps(contrast), self.step_count, None)
        if isinstance(result := next(self._steps), Solution):
            return result
        self.step_count += 1
        interval = STEP_INTERVAL_SAMPLES + result / STEP_COST_DIVISOR
        self.due_index += 1 + int(interval / (1 + (self.step_count / TYPICAL_STEP_COUNT) ** 2))
        return None
