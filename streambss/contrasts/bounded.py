"""Refinement of the likelihood's estimate by the bounds of the sources.

At an edge that is sharper than a score can follow, the error of a fit to the extreme samples falls
as 1 / n, not 1 / sqrt(n). Where bounded sources are dependent the likelihood is wrong, and the
smallest bounding parallelepiped decides alone, if held-out samples confirm it.
"""

import numpy as np

from streambss._util.linalg import normalize_unmixing, whiten_unmixing
from streambss.block import Array
from streambss.contrasts import newton
from streambss.contrasts.estimate import GAUSSIAN_KIND, Estimate, Measurement, Steps
from streambss.contrasts.likelihood import MAX_NEWTON_STEPS, solve_likelihood
from streambss.contrasts.max_abs import (
    MAX_SWEEPS,
    SIDE_SIGNS,
    TRACKED_SAMPLES,
    find_extreme_indices,
    get_tracker_depth,
    select_extreme_samples,
    sweep_max_abs,
)
from streambss.contrasts.scores import MAX_FIT_SAMPLES, fit_adaptive_scores
from streambss.contrasts.tracking import compute_outputs, update_likelihood
from streambss.diagnostics import KINDS, MIN_LINKED_DEPENDENCE

MIN_BOUNDS_SAMPLES = 8 * TRACKED_SAMPLES
# The bounds are fitted again each time that the sample count has grown by this factor.
REFIT_GROWTH = 1.25
# A source fills its bounds if they are at most this many standard deviations apart. A uniform
# source has 3.5, or 3.9 at 20 dB SNR; a sum of two has 4.6.
MAX_FILLED_RANGE = 4.1
# The narrowest output of a sheared box may exceed that by this factor.
RANGE_TOLERANCE = 1.1
# The least decrease in the log volume of held-out samples that counts.
MIN_VOLUME_GAIN = 0.02
# Faces tilt by short steps, so a box that is still shrinking gets this many rounds of them.
MAX_BOX_ROUNDS = 3
# A fit to the bounds is rejected beyond this many squared deviations from the likelihood's.
MAX_DISAGREEMENT = 16


def _get_softness(output_count: int) -> int:
    """Return the samples under the soft maximum. Fewer make it noisy, and more blur the edge."""
    return 2 * output_count + 8


def fit_faces(
    outputs: Array, is_tracked: Array, is_dependent: Array, depth: int
) -> tuple[Array, Array]:
    """Tilt each tracked face of the bounding box to lie flat on its `depth` extreme samples.

    Adding other outputs to one output leaves the determinant unchanged. So for each output, the
    volume criterion (eq. 7 of the max-abs paper) is the convex problem of the smallest range. It is
    solved by Newton's method on a soft maximum.

    Parameters
    ----------
    outputs : ndarray of shape (outputs, samples)
        Centred on the mean of the stream.
    is_tracked : ndarray of shape (outputs, 2)
    is_dependent : ndarray of shape (outputs,)
    depth : int

    Returns
    -------
    step, variance : ndarray of shape (outputs, outputs)
        The interference E and its variance, which is infinite in the rows that were not solved.
    """
    count, rows = len(outputs), np.flatnonzero(is_tracked.any(axis=1))
    step, variance = np.zeros((count, count)), np.full((count, count), np.inf)
    if not (len(rows) and 2 * (softness := _get_softness(count)) <= depth < outputs.shape[1]):
        return step, variance
    # Shape (rows, sides, samples, outputs), signed so that every face is a maximum.
    points = outputs.T[find_extreme_indices(outputs[rows], depth)] * SIDE_SIGNS[:, None, None]
    is_face, own = is_tracked[rows], np.eye(count)[rows]
    # A larger tilt would bring other samples to the face.
    max_tilt = (
        np.where(is_face, np.ptp(points[np.arange(len(rows)), :, :, rows], axis=2), np.inf).min(
            axis=1
        )
        / 2
    )
    tilt = own.copy()
    for _ in range(MAX_NEWTON_STEPS):
        heights = (points @ tilt[:, None, :, None])[..., 0]
        depths = heights.max(axis=2, keepdims=True) - heights
        width = np.partition(depths, softness, axis=2)[..., softness, None] / 2 + 1e-9
        weights = np.exp(-depths / width)
        weights *= is_face[..., None] / weights.sum(axis=2, keepdims=True)
        centroids = weights[:, :, None, :] @ points
        spread = (points - centroids) * (1 - own)[:, None, None, :]
        hessian = ((spread * (weights / width)[..., None]).mT @ spread).sum(axis=1)
        inverse = np.linalg.inv(hessian + np.eye(count) * (own[:, None, :] + 1e-3))
        move = np.matvec(inverse, gradient := centroids.sum(axis=(1, 2)) * (1 - own))
        # The quadratic model of a soft maximum holds only for moves of about its width.
        min_width = np.where(is_face, width[..., 0], np.inf).min(axis=1)
        decrement = np.sqrt(np.maximum(np.vecdot(move, gradient), 0) / min_width)
        tilt -= move / (1 + decrement[:, None])
        excess = np.maximum(np.linalg.norm(tilt - own, axis=1) / (max_tilt + 1e-30), 1)
        tilt = own + (tilt - own) / excess[:, None]
        if ((decrement < 0.05) | (excess > 1)).all():
            break
    scatter = (spread * weights[..., None]).reshape(len(rows), -1, count) @ inverse
    # The fit uses up one of the samples on the face for each output.
    errors = np.square(scatter).sum(axis=1) * (1 + count / softness) ** 2
    # Dependent samples crowd into a corner of the face, and tilt it by about the width.
    errors += np.outer(np.square(min_width * is_dependent[rows]), is_dependent) * (1 - own)
    step[rows], variance[rows] = own - tilt, np.where(decrement[:, None] < 0.3, errors, np.inf)
    return step, variance


def _apply_bounds(estimate: Estimate, centre: Array) -> None:
    """Use the fit to the extremes where it is more precise, and agrees with the likelihood."""
    unmixing, is_dependent = estimate.unmixing, estimate.is_dependent
    estimate.extreme_samples = select_extreme_samples(
        estimate.extreme_samples, unmixing, estimate.is_tracked
    )
    estimate.bounds_sample_count = estimate.sample_count
    outputs = unmixing @ (estimate.extreme_samples - centre).T
    step, variance = fit_faces(
        outputs, estimate.is_tracked, is_dependent, get_tracker_depth(unmixing)
    )
    error = estimate.variance.sum(axis=1)
    is_better = (variance.sum(axis=1) < error) & (np.vecdot(step, step) < MAX_DISAGREEMENT * error)
    is_box = np.outer(is_dependent & np.isfinite(variance).all(axis=1), is_dependent)
    estimate.unmixing = newton.apply_step(unmixing, step * (is_better[:, None] | is_box))
    is_sharper = is_better[:, None] & (variance < estimate.variance) & ~is_box
    estimate.derivatives[newton.HESSIAN, is_sharper] *= estimate.variance[is_sharper] / (
        variance[is_sharper] + 1e-30
    )
    estimate.variance = np.where(is_sharper | is_box, np.minimum(variance, 1), estimate.variance)


def _measure_ranges(outputs: Array) -> Array:
    """Return each output's range, without the few outermost samples."""
    return np.asarray(np.ptp(np.quantile(outputs, [0.002, 0.998], axis=1), axis=0))


def _minimize_volume(samples: Array, unmixing: Array) -> Steps[tuple[Array, Array]]:
    """Return the nearby matrix whose bounding box has the least volume, and its variance."""
    count, covariance = len(unmixing), samples @ samples.T / samples.shape[1]
    for _ in range(MAX_NEWTON_STEPS):
        step, variance = fit_faces(
            unmixing @ samples, np.ones((count, 2), bool), np.ones(count, bool), TRACKED_SAMPLES
        )
        unmixing = normalize_unmixing(newton.apply_step(unmixing, step), covariance)
        yield samples.shape[1] // 2 + 2 * count * TRACKED_SAMPLES
        if np.isfinite(variance).all() and np.vdot(step, step) < variance.sum() / 100:
            break
    return unmixing, np.minimum(variance, 1)


def _fit_dependent_sources(estimate: Estimate, samples: Array) -> Steps[None]:
    """Fit a box to the dependent outputs on 3/4 of the samples, and test it on the rest."""
    is_member = (estimate.compute_dependence() > MIN_LINKED_DEPENDENCE).any(axis=1)
    if not is_member.any():
        return
    subsample = samples[:, :: 1 + samples.shape[1] // MAX_FIT_SAMPLES]
    if (
        _measure_ranges(estimate.unmixing[is_member] @ subsample).min()
        > RANGE_TOLERANCE * MAX_FILLED_RANGE
    ):
        return  # A sheared box is still sub-Gaussian in some direction.
    is_member |= estimate.kinds != GAUSSIAN_KIND
    outputs, identity = estimate.unmixing[is_member] @ samples, np.eye(is_member.sum())
    is_held_out = np.arange(samples.shape[1]) // 64 % 4 == 0
    training, held_out = outputs[:, ~is_held_out], outputs[:, is_held_out]

    def measure_log_volume(unmixing: Array) -> float:
        return float(
            np.log(_measure_ranges(unmixing @ held_out) + 1e-30).sum()
            - np.linalg.slogdet(unmixing)[1]
        )

    white = whiten_unmixing(identity, training @ training.T / training.shape[1])
    rotated = sweep_max_abs(white @ training[:, :MAX_FIT_SAMPLES], MAX_SWEEPS) @ white
    yield MAX_FIT_SAMPLES * len(identity)
    box, is_filled = min(rotated, identity, key=measure_log_volume), False
    # The extremes of few samples lie in thick slabs, which allow long steps.
    thinned = training[:, :: training.shape[1] // (4 * TRACKED_SAMPLES)]
    for _ in range(MAX_BOX_ROUNDS):
        log_volume = measure_log_volume(box)
        for subsample in thinned, training:
            box, _variance = yield from _minimize_volume(subsample, box)
        is_filled = _measure_ranges(box @ held_out).max() < MAX_FILLED_RANGE
        if is_filled or measure_log_volume(box) > log_volume - MIN_VOLUME_GAIN:
            break
    if is_filled and measure_log_volume(box) < measure_log_volume(identity) - MIN_VOLUME_GAIN:
        box, variance = yield from _minimize_volume(outputs, box)
        estimate.unmixing[is_member] = box @ estimate.unmixing[is_member]
        estimate.variance[np.ix_(is_member, is_member)] = variance
        estimate.is_dependent, estimate.is_tracked[is_member] = is_member, True
        estimate.kinds[is_member] = KINDS.index("bounded")


def solve_bounded(samples: Array, mean: Array, basis: Array) -> Steps[Estimate]:
    """Solve the likelihood with adaptive scores, and refine it by any bounds of the sources."""
    estimate = yield from solve_likelihood(samples, basis, fit_adaptive_scores)
    can_fit = 2 * _get_softness(len(basis)) <= get_tracker_depth(basis) and len(basis) > 1
    if not can_fit or samples.shape[1] < MIN_BOUNDS_SAMPLES or estimate.detrending:
        estimate.is_tracked[:] = False
        return estimate
    yield from _fit_dependent_sources(estimate, samples)
    if estimate.is_tracked.any():
        outputs = compute_outputs(estimate.unmixing, samples)
        scores = fit_adaptive_scores(outputs, np.sqrt(estimate.variance.sum(axis=1)))
        estimate.extreme_samples = (
            samples.T[scores.find_edge_samples(outputs, estimate.is_tracked)] + mean
        )
        yield samples.shape[1]
        _apply_bounds(estimate, mean)
    return estimate


def update_bounded(
    estimate: Estimate, measurement: Measurement, centre: Array, metric: Array
) -> None:
    """Take the likelihood's tracking step, and refit the bounds when that is due."""
    update_likelihood(estimate, measurement, centre, metric)
    is_due = estimate.sample_count > REFIT_GROWTH * estimate.bounds_sample_count
    if is_due and estimate.is_tracked.any():
        _apply_bounds(estimate, centre)
