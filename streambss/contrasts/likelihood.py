"""Quasi-maximum-likelihood ICA of a batch of samples: FastICA, and then Newton steps."""

from typing import NamedTuple

import numpy as np

from streambss._util.linalg import whiten_unmixing
from streambss.block import Array
from streambss.contrasts import newton
from streambss.contrasts.dependence import (
    compute_dependence,
    measure_delayed_fractions,
    measure_dependence,
)
from streambss.contrasts.estimate import SILENT_ACTIVITY, Estimate, Steps, compute_purities
from streambss.contrasts.fastica import solve_fastica
from streambss.contrasts.kinds import (
    classify_outputs,
    find_gaussian_outputs,
    measure_temporal_structure,
)
from streambss.contrasts.newton import apply_step, compute_newton_step, differentiate_samples
from streambss.contrasts.representations import (
    MIN_TRANSFORM_SAMPLES,
    Detrending,
    differentiate_bins,
    measure_drift,
    represent_outputs,
    split_segments,
)
from streambss.contrasts.scores import (
    MIN_DITHER,
    MIN_FIT_SAMPLES,
    ScoreFitter,
    Scores,
    fit_adaptive_scores,
)
from streambss.diagnostics import MAX_SETTLED_INTERFERENCE

MAX_NEWTON_STEPS = 40
# The solver has converged when its steps have this fraction of the power of the sampling error.
CONVERGED_STEP_FRACTION = 0.1
# The weight of the prior on the rows' norms, in squared standard deviations of the likelihood.
NORM_PRIOR_WEIGHT = 4.0
# An output holds a source if its error is below this.
MAX_SOURCE_ERROR = 0.1
# An output with this fraction of its power in one channel is that channel's noise, such as
# rounding.
MAX_CHANNEL_FRACTION = 0.95
# An output drifts if detrending removes this fraction of its power; a white output loses 1/16.
MIN_DRIFT_FRACTION = 0.25
# The correlation of adjacent detrended samples, which is -1/8 for white noise.
MIN_COLOURED_CORRELATION = 0.05
# A pause of all sources makes each look super-Gaussian. Pauses are left out if they take a fraction
# of the time in this range; beyond it, the rest may be a mere burst.
PAUSE_FRACTIONS = 0.05, 0.8
# A room has at most this many microphones, so wider input is not tested for delays.
MAX_DELAY_TEST_OUTPUTS = 32


class Evaluation(NamedTuple):
    """The derivatives at one matrix, the scores behind them, and their Fisher information."""

    derivatives: Array
    scores: Scores
    information: Array


def evaluate_outputs(
    outputs: Array, bins: Array | None, detrending: int, fit_scores: ScoreFitter, dither: Array
) -> Evaluation:
    """Return the summed derivatives of the two results of `represent_outputs`."""
    scores = fit_scores(outputs, dither)
    derivatives, information = differentiate_samples(outputs, scores, detrending == Detrending.FULL)
    if bins is not None:
        derivatives += differentiate_bins(bins)
    return Evaluation(derivatives, scores, information)


def standardize_rows(outputs: Array) -> Array:
    """Return zero-mean (outputs, samples) scaled to unit variance."""
    return _normalize_rows(outputs) * outputs.shape[1] ** 0.5


def _normalize_rows(matrix: Array) -> Array:
    return np.asarray(matrix / np.sqrt(np.vecdot(matrix, matrix) + 1e-30)[:, None])


def _apply_matrix(matrix: Array, samples: Array) -> Array:
    return np.asarray(matrix.astype(np.float32).dot(samples))


class _Problem:
    """White samples in the representations to use.

    `channel_weights` maps the standardized channels to the white samples.
    """

    def __init__(
        self,
        white: Array,
        channel_weights: Array,
        fit_scores: ScoreFitter,
        detrending: int,
        uses_bins: bool,
    ) -> None:
        self.samples, self.bins = represent_outputs(white, detrending, uses_bins)
        self.detrending, self.fit_scores = detrending, fit_scores
        self.norm_metric = channel_weights.dot(channel_weights.T)
        # The error to be expected of FastICA, as a standard deviation.
        self.initial_dither = np.full(
            len(white), min(len(white) / white.shape[1], MAX_SETTLED_INTERFERENCE) ** 0.5
        )

    def evaluate_matrix(self, unmixing: Array, dither: Array) -> Steps[Evaluation]:
        bins = None if self.bins is None else _apply_matrix(unmixing, self.bins)
        outputs = _apply_matrix(unmixing, self.samples)
        result = evaluate_outputs(outputs, bins, self.detrending, self.fit_scores, dither)
        # An output that holds only sensor noise has a very large row. The likelihood would let a
        # little of it into every other row, by chance. This prior excludes it, as PCA would.
        gram = unmixing.dot(self.norm_metric).dot(unmixing.T)
        weights = NORM_PRIOR_WEIGHT / gram.diagonal()[:, None] * (1 - np.eye(len(gram)))
        result.derivatives[newton.CHANCE] += newton.SOLVER_CHANCE_INFORMATION * len(gram)
        result.derivatives[newton.GRADIENT] += weights * gram
        result.derivatives[newton.HESSIAN] += weights * gram.diagonal()
        yield outputs.shape[1] * (1 if bins is None else 2)
        return result

    def estimate_errors(self, unmixing: Array) -> Steps[tuple[Array, Array]]:
        """Return each output's error, dependence included, and a mask of Gaussian outputs."""
        evaluation = yield from self.evaluate_matrix(unmixing, self.initial_dither)
        sums = measure_dependence(standardize_rows(_apply_matrix(unmixing, self.samples)))
        errors = compute_newton_step(evaluation.derivatives)[1] + 2 * compute_dependence(sums)
        return errors.sum(axis=1), find_gaussian_outputs(
            evaluation.information, self.samples.shape[1]
        )

    def iterate_newton(self, unmixing: Array) -> Steps[tuple[Array, Array, Evaluation]]:
        """Step until the steps are below the sampling error. Return the matrix and that error."""
        dither, gain, last_step = (
            self.initial_dither,
            np.ones(unmixing.shape),
            np.zeros(unmixing.shape),
        )
        for _ in range(MAX_NEWTON_STEPS):
            evaluation = yield from self.evaluate_matrix(unmixing, dither)
            step, variance = compute_newton_step(evaluation.derivatives)
            # On real data the curvature is underestimated for some pairs, whose steps alternate.
            gain = np.where(step * last_step < 0, gain / 2, np.minimum(gain * 1.25, 1))
            gain, last_step = (gain + gain.T) / 2, step
            unmixing = _normalize_rows(apply_step(unmixing, step := gain * step))
            step_power, error = np.vecdot(step, step), variance.sum(axis=1)
            finer = np.sqrt(np.maximum(step_power, error / 4)).clip(dither / 4, dither)
            ratios = step_power / np.minimum(error + MIN_DITHER**2, MAX_SETTLED_INTERFERENCE / 3)
            if ratios.mean() < CONVERGED_STEP_FRACTION and (finer + MIN_DITHER > dither / 3).all():
                break
            dither = finer
        return unmixing, np.minimum(variance + last_step**2, 1), evaluation


def solve_likelihood(
    samples: Array, basis: Array, fit_scores: ScoreFitter, uses_time: bool = True
) -> Steps[Estimate]:
    """Return the estimate that separates a batch of samples.

    Parameters
    ----------
    samples : ndarray of shape (channels, samples)
        Of zero mean.
    basis : ndarray of shape (outputs, channels)
        Whitens `samples`. The solver starts from its rows.
    fit_scores : callable
    uses_time : bool
        Whether the order of the samples may be used.
    """
    count, sample_count = len(basis), samples.shape[1]
    if sample_count < max(MIN_FIT_SAMPLES, 2 * count) or not count:
        return Estimate.create_unknown(basis, sample_count)
    white = basis.dot(samples).astype(np.float32)
    yield sample_count
    rotation, is_gaussian = yield from solve_fastica(white, np.eye(count))
    white, basis = _apply_matrix(rotation, white), rotation.dot(basis)
    channel_weights = basis * np.sqrt(np.vecdot(samples, samples) / sample_count)
    uses_time = uses_time and sample_count >= MIN_TRANSFORM_SAMPLES and count > 1
    uses_time = uses_time and bool(is_gaussian.sum() > 1 or measure_temporal_structure(white).any())
    detrending, start = Detrending.NONE, np.eye(count)
    if uses_time:
        segments = split_segments(white)[~is_gaussian]
        is_pause = (np.vecdot(segments, segments) < SILENT_ACTIVITY * segments.shape[2]).all(axis=0)
        if len(segments) > 1 and PAUSE_FRACTIONS[0] < is_pause.mean() < PAUSE_FRACTIONS[1]:
            return (yield from _solve_without_pauses(samples, is_pause, basis, fit_scores))
        detrending, start = yield from _choose_detrending(white, channel_weights, fit_scores)
    problem = _Problem(white, channel_weights, fit_scores, detrending, uses_time)
    unmixing, variance, evaluation = yield from problem.iterate_newton(start)
    estimate = Estimate.create_unknown(unmixing.dot(basis), sample_count)
    estimate.derivatives, estimate.variance = evaluation.derivatives, variance
    estimate.detrending, estimate.uses_bins = detrending, uses_time
    outputs = _apply_matrix(unmixing, problem.samples)
    scores = evaluation.scores
    if fit_scores is not fit_adaptive_scores:  # The kinds are read from the quantile knots.
        scores = fit_adaptive_scores(outputs, problem.initial_dither)
    estimate.kinds = classify_outputs(outputs, scores, evaluation.information)
    estimate.is_tracked = scores.find_hard_edges(outputs.shape[1])
    estimate.dependence_sums = measure_dependence(
        standardize_rows(outputs) if detrending else outputs
    )
    yield sample_count
    if uses_time and count <= MAX_DELAY_TEST_OUTPUTS:
        estimate.delayed_fractions = measure_delayed_fractions(outputs)
    return estimate


def _choose_detrending(
    white: Array, channel_weights: Array, fit_scores: ScoreFitter
) -> Steps[tuple[Detrending, Array]]:
    """Return the detrending to use and the matrix to start from, given FastICA's outputs `white`.

    FastICA separates drift in preference to the sources, and is misled by a level that they share.
    Its result is replaced only if the detrended samples clearly show other sources, or if it has
    itself identified few.
    """
    count, drift = len(white), measure_drift(white)
    problem = _Problem(white, channel_weights, fit_scores, Detrending.FULL, uses_bins=False)
    covariance = problem.samples.dot(problem.samples.T).astype(float) / problem.samples.shape[1]
    basis = whiten_unmixing(np.eye(count), covariance)
    yield white.shape[1]
    rotation, _ = yield from solve_fastica(_apply_matrix(basis, problem.samples), np.eye(count))
    unmixing = rotation.dot(basis)
    errors, is_noise = yield from problem.estimate_errors(unmixing)
    is_source = (errors < MAX_SOURCE_ERROR) & ~is_noise
    is_slow, start = drift.diagonal() > MIN_DRIFT_FRACTION, _normalize_rows(unmixing)
    is_clear = is_source.all() or is_slow.all()
    if is_clear and _has_other_sources(unmixing, is_source, is_slow, channel_weights):
        # Independent slow sources are uncorrelated. Drift that reaches several outputs is not.
        shared = np.abs(start.dot(drift).dot(start.T) * (1 - np.eye(count))).max(axis=1)
        has_drift = np.quantile(shared[is_source], 0.2, method="nearest") > MAX_SOURCE_ERROR
        if has_drift or not is_slow.all():
            return Detrending.FULL if has_drift else Detrending.NONE, start
    # Where the detrended samples are mostly white sensor noise, they would bias the estimate.
    lagged = np.vecdot(problem.samples[:, 1:], problem.samples[:, :-1]) / covariance.diagonal()
    is_coloured = np.median(lagged) > MIN_COLOURED_CORRELATION * white.shape[1]
    if is_coloured and np.median(drift.diagonal()) > MIN_DRIFT_FRACTION:
        if is_slow.all() and _has_other_sources(unmixing, ~is_noise, is_slow, channel_weights):
            return Detrending.PARTIAL, start
        problem = _Problem(white, channel_weights, fit_scores, Detrending.NONE, uses_bins=False)
        if np.median((yield from problem.estimate_errors(np.eye(count)))[0]) > MAX_SOURCE_ERROR:
            return Detrending.PARTIAL, start
    return Detrending.NONE, np.eye(count)


def _solve_without_pauses(
    samples: Array, is_pause: Array, basis: Array, fit_scores: ScoreFitter
) -> Steps[Estimate]:
    """Solve on the segments that are not in `is_pause`, and scale the result to all `samples`."""
    active = split_segments(samples)[:, ~is_pause].reshape(len(samples), -1)
    active -= active.mean(axis=1, keepdims=True)
    white = whiten_unmixing(basis, active @ active.T / active.shape[1])
    estimate = yield from solve_likelihood(active, white, fit_scores)
    estimate.rescale(1 / (estimate.unmixing @ samples).std(axis=1))
    estimate.sample_count = float(samples.shape[1])
    return estimate


def _has_other_sources(
    unmixing: Array, is_source: Array, is_slow: Array, channel_weights: Array
) -> bool:
    """Return True if the sources that `unmixing` finds in FastICA's detrended outputs are new."""
    if is_source.sum() < 2:
        return False
    mixing = np.linalg.pinv(unmixing)
    channel_fractions = compute_purities(np.linalg.pinv(channel_weights).dot(mixing).T[is_source])
    if np.median(channel_fractions.max(axis=1)) > MAX_CHANNEL_FRACTION:
        return False
    # A slow output is nearly absent from the detrended samples, so the least leak dominates it
    # there. The relative gain array ignores that: it is 1 for a shared source at any scale.
    gain_errors = np.abs(unmixing * mixing.T - 1).min(axis=1)[is_source]
    impurities = 1 - compute_purities(mixing[~is_slow]).max(axis=1, initial=0)
    return bool(max(np.median(gain_errors), impurities.max(initial=0)) > MAX_SETTLED_INTERFERENCE)
