"""The estimating equations of each pair of outputs, and the Newton step that solves them.

With outputs ``y = (I + E) s`` and small E, ``sum(psi_i(y_i) * y_j)`` is about
``hessian[i, j] * E[i, j] + coupling[i, j] * E[j, i]``. Each pair is therefore a 2 x 2 system. The
equations are weighted so that the gradient's variance equals the Hessian, so the systems of several
representations, windows or workers are combined by addition. Equation numbers refer to
docs/method.md.
"""

import numpy as np

from streambss._kernels.jit import jit_kernel
from streambss._kernels.matmul import compute_inner_products
from streambss.block import Array
from streambss.contrasts.scores import Scores, apply_scores

# The planes of a derivatives array, which has shape (PLANE_COUNT, outputs, outputs). CHANCE is the
# part of the Hessian that Gaussian noise would give. The UNBIASED planes are immune to sensor
# noise.
GRADIENT, HESSIAN, COUPLING, CHANCE, UNBIASED_GRADIENT, UNBIASED_HESSIAN, PLANE_COUNT = range(7)
# The gradient's variance is measured from its scatter over this many parts of the samples.
PART_COUNT = 8
# Curvatures are products of sums over blocks of this length, which follow a source's activity.
CURVATURE_BLOCK_SAMPLES = 256
# The information, in samples, that a fitted score finds in Gaussian noise. A solver finds more for
# each output, since it selects the least Gaussian directions.
CHANCE_INFORMATION, SOLVER_CHANCE_INFORMATION = 60, 40
# The pairwise model is linear, so a step adds at most this much of the other outputs to one.
MAX_STEP_NORM = 0.3
# Steps are damped so that estimation noise alone moves an output by at most this power.
MAX_NOISE_STEP_POWER = 0.05
# Up to this Fisher information (a uniform source at 20 dB SNR), an output may hold so much sensor
# noise that cancelling it matters more than interference. From twice this value, it cannot.
MAX_NOISY_INFORMATION = 4.0
# Where a score has a negative slope, dependent outputs can give any curvature. This is its floor.
MIN_CURVATURE_FRACTION = 1 / 64


def differentiate_samples(outputs: Array, scores: Scores, is_debiased: bool) -> tuple[Array, Array]:
    """Return the derivatives (eq. 3 to 5), and each output's Fisher information.

    Parameters
    ----------
    outputs : float32 ndarray of shape (outputs, samples)
    scores : Scores
    is_debiased : bool
        Remove the bias from sensor noise for every output, and not only for those with little
        noise.
    """
    count, sample_count = outputs.shape
    block_count = PART_COUNT * max(sample_count // PART_COUNT // CURVATURE_BLOCK_SAMPLES, 1)
    values, block_sums = apply_scores(scores, outputs, block_count)
    products = compute_inner_products(values, count, PART_COUNT)
    curvatures = compute_inner_products(block_sums, count, PART_COUNT)
    derivatives, moments = np.zeros((PLANE_COUNT, count, count)), np.empty((4, count))
    _weight_equations(
        products, curvatures, block_sums, sample_count, is_debiased, moments, derivatives
    )
    return derivatives, moments[-1]


@jit_kernel
def _weight_equations(
    products: Array,
    curvatures: Array,
    block_sums: Array,
    sample_count: int,
    is_debiased: bool,
    moments: Array,
    derivatives: Array,
) -> None:
    count, block_length = products.shape[1], sample_count / block_sums.shape[1]
    scale, slope, power, information = moments[0], moments[1], moments[2], moments[3]
    for i in range(count):
        score_energy = slope_sum = energy = 0.0
        for part in range(PART_COUNT):
            score_energy += products[part, i, i]
        for block in range(block_sums.shape[1]):
            slope_sum += block_sums[i, block]
            energy += block_sums[count + i, block]
        # At this scale, a score's mean square equals its mean slope, as the true score's does.
        scale[i] = max(slope_sum, 0.0) / score_energy if score_energy else 0.0
        slope[i], power[i] = scale[i] * slope_sum, energy / sample_count
        information[i] = slope[i] * power[i] / sample_count
    for i in range(count):
        for j in range(count):
            if i == j or not (slope[i] and power[i] and power[j]):
                continue
            own = score_product = output_product = p = x = q = 0.0
            for part in range(PART_COUNT):
                own += products[part, i, count + i]
                score_product += products[part, i, j]
                output_product += products[part, i, count + j]
                q, p = q + curvatures[part, i, j], p + curvatures[part, i, count + j]
                x += curvatures[part, i, 2 * count + j]
            gain = scale[i] / block_length
            p = max(gain * p, MIN_CURVATURE_FRACTION * sample_count * power[j] / power[i])
            x = max(gain * scale[j] * x, MIN_CURVATURE_FRACTION * slope[i])
            q = max(gain * scale[j] * q, x * x / p)
            debiasing = min(max(information[j] / MAX_NOISY_INFORMATION - 1, 0.0), 1.0)
            for plane in (GRADIENT, UNBIASED_GRADIENT):
                beta = (debiasing if plane == GRADIENT and not is_debiased else 1.0) * slope[i] / q
                beta = min(beta, p / x)
                hessian = max(p - beta * x, 1e-9 * p)
                gradient, scatter = (
                    scale[i] * (output_product - beta * scale[j] * score_product),
                    0.0,
                )
                for part in range(PART_COUNT):
                    term = products[part, i, count + j] - beta * scale[j] * products[part, i, j]
                    fraction = min(max(gain * curvatures[part, i, count + j] / p, 0.0), 1.0)
                    scatter += (scale[i] * term - fraction * gradient) ** 2
                # The scatter of so few parts reaches twice its expectation by chance.
                variance = max(hessian - beta * (x - beta * q), hessian / 2, scatter / 2)
                weight = hessian / variance
                derivatives[plane, i, j] = weight * gradient
                derivatives[plane + HESSIAN, i, j] = weight * hessian
                if plane == GRADIENT:
                    coupling = scale[i] * own * (1 - beta * slope[j] / sample_count)
                    derivatives[COUPLING, i, j] = weight * coupling
                    derivatives[CHANCE, i, j] = weight * CHANCE_INFORMATION


@jit_kernel
def _solve_pairs(gradient: Array, derivatives: Array, step: Array, variance: Array) -> None:
    count, hessian, coupling = len(step), derivatives[HESSIAN], derivatives[COUPLING]
    for i in range(count):
        for j in range(count):
            # Two Gaussian outputs give a singular system, so both curvatures are raised.
            own, other = hessian[i, j] + 1, hessian[j, i] + 1
            shared = max(coupling[i, j] * coupling[j, i], 0.0)
            least = shared + max(0.02 * shared, np.sqrt(own * other) * count / MAX_NOISE_STEP_POWER)
            damping = np.sqrt(max(1.0, least / (own * other)))
            explained = damping * other * gradient[i, j] - coupling[i, j] * gradient[j, i]
            step[i, j] = explained / (damping**2 * own * other - shared)
            chance = np.sqrt(derivatives[CHANCE, i, j] * derivatives[CHANCE, j, i])
            determinant = own * other - (np.sqrt(shared) + chance) ** 2
            variance[i, j] = other / determinant if determinant > other else 1.0
        variance[i, i] = 0


def compute_newton_step(derivatives: Array, latest: Array | None = None) -> tuple[Array, Array]:
    """Return the interference E that explains the gradient (eq. 6), and its variance (eq. 7).

    The gradient is that of `latest`, if given. A variance is at most 1.
    """
    step, variance = np.empty((2, *derivatives.shape[1:]))
    _solve_pairs((derivatives if latest is None else latest)[GRADIENT], derivatives, step, variance)
    return step, variance


def apply_step(unmixing: Array, step: Array) -> Array:
    """Return `unmixing` with the interference `step` subtracted from its outputs."""
    if np.vdot(step, step) > MAX_STEP_NORM**2:
        step = step / np.maximum(np.linalg.norm(step, axis=1, keepdims=True) / MAX_STEP_NORM, 1)
    return np.asarray(unmixing - step.dot(unmixing))
