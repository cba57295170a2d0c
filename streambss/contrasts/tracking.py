"""The likelihood's tracking step: measure one window, and take one Newton step on it."""

import numpy as np

from streambss.block import Array
from streambss.contrasts import newton
from streambss.contrasts.dependence import measure_dependence
from streambss.contrasts.estimate import Estimate, Measurement
from streambss.contrasts.likelihood import evaluate_outputs, standardize_rows
from streambss.contrasts.representations import represent_outputs
from streambss.contrasts.scores import ScoreFitter
from streambss.diagnostics import MAX_SETTLED_INTERFERENCE

# Outputs are clipped to this, so that their fourth powers are finite in float32.
MAX_OUTPUT = 1e8
# The degrees of freedom of the Student t model of a window's mean, which limits the pull of drift.
MEAN_DEGREES_OF_FREEDOM = 4
# An equation counts fully up to this squared deviation, and beyond it as a Student t model has it.
MAX_WINDOW_CHI_SQUARE = 9


def compute_outputs(unmixing: Array, samples: Array) -> Array:
    """Return ``unmixing @ samples`` as float32."""
    outputs = np.empty((len(unmixing), samples.shape[1]), np.float32)
    return np.asarray(unmixing.dot(samples).clip(-MAX_OUTPUT, MAX_OUTPUT, outputs))


def measure_window(
    estimate: Estimate,
    samples: Array,
    mean: Array,
    centre: Array,
    is_active: Array,
    fit_scores: ScoreFitter,
) -> Measurement:
    """Return the statistics of a window under `estimate`, which is not modified.

    Parameters
    ----------
    estimate : Estimate
    samples : ndarray of shape (channels, samples)
        The window, minus its `mean`.
    mean, centre : ndarray of shape (channels,)
        The means of the window and of the whole stream.
    is_active : ndarray of shape (outputs,)
        The outputs whose sources are not silent. The others hold only leakage and noise.
    fit_scores : callable
    """
    outputs, sample_count = compute_outputs(estimate.unmixing, samples), samples.shape[1]
    represented, bins = represent_outputs(outputs, estimate.detrending, estimate.uses_bins)
    dither = np.sqrt(np.minimum(estimate.variance.sum(axis=1), MAX_SETTLED_INTERFERENCE) / 4)
    derivatives, scores, _ = evaluate_outputs(
        represented, bins, estimate.detrending, fit_scores, dither
    )
    if estimate.detrending:
        represented = standardize_rows(represented)
    else:
        # A source that is slower than a window shows only in the window's mean.
        offsets = estimate.unmixing.dot(mean - centre)
        weights = 1 / (1 / sample_count + offsets**2 / MEAN_DEGREES_OF_FREEDOM)
        regressors = weights[:, None] * offsets
        np.fill_diagonal(regressors, 0)
        derivatives[newton.GRADIENT] += regressors * offsets[:, None]
        derivatives[newton.HESSIAN] += regressors * offsets
    dependence_sums = measure_dependence(represented)
    if not is_active.all():
        derivatives *= is_active
        dependence_sums *= np.outer(is_active, is_active)
    extreme_samples = estimate.extreme_samples[:0]
    if estimate.is_tracked.any():
        extreme_samples = samples.T[scores.find_edge_samples(outputs, estimate.is_tracked)] + mean
    return Measurement(sample_count, derivatives, dependence_sums, extreme_samples)


def limit_influence(measurement: Measurement) -> None:
    """Reduce, in place, the weight of each equation that deviates far from the estimate.

    Two sources that are smooth within a window can be strongly correlated there, by chance.
    """
    derivatives = measurement.derivatives
    for planes in derivatives[: newton.UNBIASED_GRADIENT], derivatives[newton.UNBIASED_GRADIENT :]:
        planes /= np.maximum(planes[0] ** 2 / (MAX_WINDOW_CHI_SQUARE * planes[1] + 1e-30), 1)


def update_likelihood(
    estimate: Estimate, measurement: Measurement, centre: Array, metric: Array
) -> None:
    """Take the Newton step of one window, under the curvature of all windows so far.

    The gradient of the earlier windows is zero at the current matrix.
    """
    estimate.add_statistics(measurement)
    step, variance = newton.compute_newton_step(estimate.derivatives, measurement.derivatives)
    if estimate.is_dependent.any():  # Dependent sources have a gradient at the true matrix.
        is_bounded = estimate.dependent_pairs
        step[is_bounded], variance[is_bounded] = 0, estimate.variance[is_bounded]
    estimate.unmixing, estimate.variance = newton.apply_step(estimate.unmixing, step), variance
