"""Model-free measures of the dependence that remains between outputs."""

import numpy as np

from streambss._kernels.jit import jit_kernel
from streambss._kernels.matmul import compute_inner_products
from streambss.block import Array
from streambss.contrasts.representations import SEGMENT_SAMPLES, split_segments

# The significance of a correlation is measured by its scatter over this many parts of the samples.
PART_COUNT = 16
# Magnitudes are clipped at this many standard deviations, so that a few peaks do not dominate.
MAX_MAGNITUDE = 4.0
# The variance of the difference of two magnitudes of unit Gaussian values.
MAGNITUDE_DIFFERENCE_VARIANCE = 2 - 4 / np.pi
# The squared t statistic that a correlation must exceed: a constant, plus a multiple of the log of
# the output count, since more pairs reach more by chance.
MIN_SIGNIFICANCE, SIGNIFICANCE_PER_LOG_COUNT = 6, 7
# A few narrowband sources can be in quadrature by chance, so most outputs must exceed this.
MIN_DELAYED_FRACTION = 0.06


@jit_kernel
def _subtract_lagged_magnitudes(outputs: Array, differences: Array) -> None:
    lag, limit = SEGMENT_SAMPLES // 2, np.float32(MAX_MAGNITUDE)
    for i in range(len(outputs)):
        for start in range(0, differences.shape[1], lag):
            first, second = outputs[i, 2 * start :], outputs[i, 2 * start + lag :]
            target = differences[i, start:]
            for t in range(lag):
                target[t] = min(abs(first[t]), limit) - min(abs(second[t]), limit)


def measure_dependence(outputs: Array) -> Array:
    """Return the sums from which `compute_dependence` gets eq. 9, of shape (3, outputs, outputs).

    `outputs` is float32 (outputs, samples), of about unit variance. The sums of several windows are
    combined by addition. They are the sample count, the sum of products, and its variance.
    """
    count, length = len(outputs), outputs.shape[1] // SEGMENT_SAMPLES * (SEGMENT_SAMPLES // 2)
    _subtract_lagged_magnitudes(outputs, differences := np.empty((count, length), np.float32))
    sums = np.zeros((3, count, count))
    _sum_parts(compute_inner_products(differences, count, PART_COUNT), length, sums)
    return sums


@jit_kernel
def _sum_parts(products: Array, sample_count: int, sums: Array) -> None:
    for i in range(products.shape[1]):
        for j in range(i):
            total = square = 0.0
            for part in range(PART_COUNT):
                total, square = total + products[part, i, j], square + products[part, i, j] ** 2
            # The larger of the scatter and the variance for independent samples.
            energy = other_energy = 0.0
            for part in range(PART_COUNT):
                energy, other_energy = (
                    energy + products[part, i, i],
                    other_energy + products[part, j, j],
                )
            variance = max(
                square - total**2 / PART_COUNT, energy * other_energy / (sample_count + 1)
            )
            sums[0, i, j], sums[1, i, j], sums[2, i, j] = sample_count, total, variance
            sums[0, j, i], sums[1, j, i], sums[2, j, i] = sample_count, total, variance


def compute_dependence(sums: Array, is_likely: bool = False) -> Array:
    """Return the magnitude of each pair's correlation in eq. 9, or 0 where chance explains it.

    If dependence `is_likely` beforehand, the number of pairs is not corrected for.
    """
    count, total, variance = sums
    correction = 0 if is_likely else SIGNIFICANCE_PER_LOG_COUNT * np.log(max(len(total), 1))
    is_significant = total**2 > variance * (MIN_SIGNIFICANCE + correction)
    return np.asarray(is_significant * np.abs(total) / (MAGNITUDE_DIFFERENCE_VARIANCE * count + 1))


def measure_delayed_fractions(outputs: Array) -> Array:
    """Return the fraction of each output's power that is in quadrature with another output.

    An instantaneous mixture of independent sources has a real cross-spectrum, however many sources
    there are. An imaginary part therefore shows delays between the channels.
    """
    from scipy import fft

    window = np.hanning(SEGMENT_SAMPLES).astype(np.float32)
    spectra = fft.rfft(split_segments(outputs) * window).transpose(2, 0, 1)
    # The product of the estimates from even and odd segments has no bias from chance.
    first, second = (
        (half @ half.conj().mT) for half in (spectra[..., ::2].copy(), spectra[..., 1::2].copy())
    )
    first_powers, second_powers = (each.diagonal(0, 1, 2).real + 1e-20 for each in (first, second))
    powers = np.sqrt(first_powers * second_powers)
    explained = (first.imag * second.imag / powers[:, None, :]).sum(axis=0)
    fractions = explained.max(axis=1) / powers.sum(axis=0)
    return np.asarray(fractions.clip(0) * (np.median(fractions) > MIN_DELAYED_FRACTION), float)
