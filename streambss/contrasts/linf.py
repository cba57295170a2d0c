"""The max-abs paper's method: Givens rotations that minimize the sum of the outputs' ranges.

The likelihood does not move the matrix here. It only measures the error that the sweeps leave.
"""

import numpy as np

from streambss._util.linalg import compute_output_variances, normalize_unmixing, whiten_unmixing
from streambss.block import Array
from streambss.contrasts.estimate import Estimate, Measurement, Steps
from streambss.contrasts.fastica import solve_fastica
from streambss.contrasts.kinds import classify_outputs
from streambss.contrasts.likelihood import evaluate_outputs
from streambss.contrasts.max_abs import MAX_SWEEPS, select_extreme_samples, sweep_max_abs
from streambss.contrasts.newton import compute_newton_step
from streambss.contrasts.representations import Detrending
from streambss.contrasts.scores import MIN_FIT_SAMPLES, fit_adaptive_scores
from streambss.contrasts.tracking import compute_outputs


def solve_linf(samples: Array, mean: Array, basis: Array) -> Steps[Estimate]:
    """Return the rotation of the rows of `basis` with the least cost, scaled to unit variance."""
    (count, _), sample_count = basis.shape, samples.shape[1]
    covariance, outputs = samples @ samples.T / sample_count, basis @ samples
    estimate = Estimate.create_unknown(normalize_unmixing(basis, covariance), sample_count)
    estimate.is_dependent[:] = estimate.is_tracked[:] = True
    if count < 2 or sample_count < MIN_FIT_SAMPLES:
        return estimate
    # Far from the sources the cost has local minima, which FastICA avoids.
    white = whiten_unmixing(np.eye(count), basis @ covariance @ basis.T)
    rotation, _ = yield from solve_fastica(compute_outputs(white, outputs), np.eye(count))
    rotation = whiten_unmixing(rotation @ white, np.eye(count))
    if np.ptp(rotation @ outputs, axis=1).sum() < np.ptp(outputs, axis=1).sum():
        basis, outputs = rotation @ basis, rotation @ outputs
    estimate.unmixing = normalize_unmixing(sweep_max_abs(outputs, MAX_SWEEPS) @ basis, covariance)
    yield sample_count * count
    outputs = compute_outputs(estimate.unmixing, samples)
    evaluation = evaluate_outputs(
        outputs, None, Detrending.NONE, fit_adaptive_scores, np.full(count, sample_count**-0.5)
    )
    step, variance = compute_newton_step(evaluation.derivatives)
    estimate.derivatives, estimate.variance = (
        evaluation.derivatives,
        np.minimum(variance + step**2, 1),
    )
    estimate.kinds = classify_outputs(outputs, evaluation.scores, evaluation.information)
    estimate.extreme_samples = (
        select_extreme_samples(samples.T, estimate.unmixing, estimate.is_tracked) + mean
    )
    return estimate


def update_linf(estimate: Estimate, measurement: Measurement, centre: Array, metric: Array) -> None:
    """Sweep over the tracked extremes, starting from the previous window's rotation.

    The rotated rows are orthonormal under `metric`, and keep their previous scale.
    """
    estimate.add_statistics(measurement)
    step, variance = compute_newton_step(measurement.derivatives)
    floor = compute_newton_step(estimate.derivatives)[1]
    estimate.variance += (np.clip(step**2 - variance, floor, 1) - estimate.variance) / 2
    estimate.extreme_samples = select_extreme_samples(
        estimate.extreme_samples, estimate.unmixing, estimate.is_tracked
    )
    start = whiten_unmixing(estimate.unmixing, metric)
    rotation = sweep_max_abs(start @ (estimate.extreme_samples - centre).T, 2)
    estimate.unmixing = np.sqrt(compute_output_variances(estimate.unmixing, metric))[:, None] * (
        rotation @ start
    )
