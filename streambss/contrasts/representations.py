"""Three representations of the outputs, and the derivatives of the likelihood in each.

Each applies the same linear transform in time to every output, so the mixing matrix is unchanged.
The samples show a source's distribution. The detrended samples show it without drift. The
time-frequency bins show its spectrum and its activity.
"""

from enum import IntEnum

import numpy as np

from streambss.block import Array
from streambss.contrasts import newton
from streambss.contrasts.newton import PART_COUNT
from streambss.contrasts.scores import MIN_DITHER

# Samples are related only within segments of this length, so segments can be concatenated freely.
SEGMENT_SAMPLES = 256
# Fewer samples than this are used only as they are.
MIN_TRANSFORM_SAMPLES = 2 * SEGMENT_SAMPLES
# Segments below this fraction of the mean power are mostly sensor noise, and are not amplified.
MIN_SEGMENT_POWER = 0.02
# A block is limited to this multiple of its segment's power. Mostly it holds a step in an offset.
MAX_BLOCK_POWER = 6.0
# A time-frequency bin holds this many adjacent frequencies of two successive segments.
BIN_FREQUENCIES = 4
BIN_SIZE, PART_BANDS = 2 * BIN_FREQUENCIES, SEGMENT_SAMPLES // BIN_FREQUENCIES // PART_COUNT
# The variance of the log of a chi-square with `BIN_SIZE` degrees of freedom, 0.284, plus a margin.
STATIONARY_LOG_VARIANCE = 0.3
# A steep spectrum varies within a bin, so two equal ones seem to differ by up to this fraction.
SPECTRAL_CHANCE = 0.03
# Noise exceeds this multiple of its floor in one bin of a thousand.
NOISE_FLOOR_FACTOR = 5.0
# The floor is lowered by this power of the ratio between the median band and a low one.
SLOPE_EXPONENT = 4


class Detrending(IntEnum):
    """How drift is removed. The value is the length of the blocks whose means are subtracted."""

    NONE = 0
    #: The drift is no source, so no equation may see it or be biased by what remains of it.
    FULL = 8
    #: The sources have a 1/f spectrum, as in EEG. The time-frequency bins keep all frequencies.
    PARTIAL = 16


def represent_outputs(
    outputs: Array, detrending: int, uses_bins: bool
) -> tuple[Array, Array | None]:
    """Return zero-mean float32 outputs, detrended as requested, and their bins or None."""
    if outputs.shape[1] < MIN_TRANSFORM_SAMPLES:
        return outputs, None
    detrended = detrend_outputs(outputs, int(detrending)) if detrending else outputs
    if not uses_bins:
        return detrended, None
    return detrended, compute_bins(detrended if detrending == Detrending.FULL else outputs)


def detrend_outputs(outputs: Array, block_length: int) -> Array:
    """Subtract the mean of each block, and scale each segment to about equal total power.

    The scaling removes a level that all sources share, and limits the weight of a burst.
    """
    blocks = split_segments(outputs).reshape(len(outputs), -1, block_length)
    ones = np.ones(block_length, np.float32)
    blocks = blocks - blocks.dot(ones / block_length)[..., None]
    energies = np.square(blocks).dot(ones)
    powers = (1 / len(outputs) / (energies.mean(axis=1) + 1e-30)).dot(energies)
    powers = powers.reshape(-1, SEGMENT_SAMPLES // block_length)
    levels = powers.mean(axis=1, keepdims=True) + MIN_SEGMENT_POWER
    blocks *= np.maximum(levels, powers / MAX_BLOCK_POWER).reshape(-1, 1) ** -0.5
    return np.asarray(blocks.reshape(len(outputs), -1))


def measure_drift(outputs: Array) -> Array:
    """Return the covariance of the part of zero-mean outputs that `Detrending.PARTIAL` removes."""
    blocks = split_segments(outputs).reshape(len(outputs), -1, Detrending.PARTIAL)
    means = blocks.dot(np.full(blocks.shape[2], 1 / blocks.shape[2], np.float32))
    return np.asarray(means.dot(means.T) / means.shape[1], float)


def split_segments(outputs: Array) -> Array:
    """Return the whole segments of (outputs, samples), as (outputs, segments, samples)."""
    count = outputs.shape[1] // SEGMENT_SAMPLES
    return outputs[:, : count * SEGMENT_SAMPLES].reshape(len(outputs), count, SEGMENT_SAMPLES)


def compute_bins(outputs: Array) -> Array:
    """Return each segment's cosine transform, ordered by (frequency range, index in bin, bin)."""
    from scipy import fft

    segments = split_segments(outputs)
    spectra = fft.dct(segments[:, : segments.shape[1] // 2 * 2], norm="ortho")
    bins = spectra.reshape(len(outputs), -1, 2, PART_COUNT, PART_BANDS, BIN_FREQUENCIES)
    return np.asarray(bins.transpose(0, 3, 2, 5, 4, 1).reshape(len(outputs), -1))


def _estimate_variances(energies: Array) -> tuple[Array, Array, Array]:
    """Shrink log `energies` of shape (parts, outputs, bands, times) towards each band's mean.

    Return the expected energies, the weight of each bin's own energy in them, and each output's
    noise floor. That is near the lowest band if half of the spectrum is flat, and else far below.
    """
    logs = np.log(energies)
    residuals = logs - (spectra := logs.mean(axis=3, keepdims=True))
    spreads = np.square(residuals).mean(axis=(0, 2, 3), keepdims=True)
    weights = np.maximum(1 - STATIONARY_LOG_VARIANCE / (spreads + 1e-30), 0)
    ordered = np.sort(spectra.swapaxes(0, 1).reshape(len(spreads[0]), -1, 1), axis=1)
    low, middle = ordered[:, PART_BANDS], ordered[:, ordered.shape[1] // 2]
    own_weights = weights[..., 0] + (1 - weights[..., 0]) / energies.shape[3]
    return (
        np.exp(spectra + weights * residuals),
        own_weights,
        np.exp(low - SLOPE_EXPONENT * (middle - low)),
    )


def differentiate_bins(bins: Array) -> Array:
    """Return the derivatives for Gaussian values with one variance in each bin (eq. 8).

    See "Blind separation of instantaneous mixtures of nonstationary sources".
    """
    count, shape = len(bins), (PART_COUNT, len(bins), -1)
    values = bins.reshape(count, PART_COUNT, BIN_SIZE, -1).swapaxes(0, 1)
    energies = np.einsum("pikb,pikb->pib", values, values)
    mean_energies = energies.mean(axis=(0, 2), keepdims=True)
    energies += MIN_DITHER**2 * (mean_energies + MIN_DITHER**2)
    variances, own_weights, floors = _estimate_variances(
        energies.reshape(PART_COUNT, count, PART_BANDS, -1)
    )
    precisions, feedback = 1 / variances.reshape(shape), own_weights * (2 / BIN_SIZE)
    # Sensor noise is correlated between outputs, and would pass for interference. So an output is a
    # regressor only as far as it rises above its noise floor.
    gates = np.maximum(
        1 - np.minimum(NOISE_FLOOR_FACTOR * floors, mean_energies / 2) * precisions, 0
    )
    scores, regressors = (
        (values * each[:, :, None]).reshape(shape) for each in (precisions, gates)
    )
    signals, ratios = energies * gates, energies * precisions
    gradients, hessians = scores @ regressors.mT, (precisions * (1 - feedback)) @ signals.mT
    gradient, hessian = (
        gradients.sum(axis=0, dtype=float),
        hessians.sum(axis=0, dtype=float) + 1e-30,
    )
    variance = ((ratios * precisions) @ (signals * gates).mT).sum(axis=0) / BIN_SIZE
    scatter = np.square(gradients - hessians / hessian * gradient).sum(axis=0)
    weights = hessian / (np.maximum(variance, scatter / 2) + 1e-30)
    coupling = (ratios @ (gates + feedback * (1 - gates) * (gates > 0)).mT).sum(axis=0)
    derivatives = np.zeros((newton.PLANE_COUNT, count, count))
    derivatives[: newton.CHANCE] = weights * (gradient, hessian, coupling) * (1 - np.eye(count))
    derivatives[newton.CHANCE] = (
        newton.CHANCE_INFORMATION + SPECTRAL_CHANCE * derivatives[newton.COUPLING]
    )
    return derivatives
