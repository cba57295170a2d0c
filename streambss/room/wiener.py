"""The local Gaussian model, and its multichannel Wiener filter.

A bin's vector of microphone values x is Gaussian with covariance ``S = sum_k v_k R_k``, where R_k
is source k's spatial covariance at that frequency and v_k is its variance in that bin, as in
"Under-determined reverberant audio source separation using a full-rank spatial covariance model".
The estimate of source k's image is ``v_k R_k inv(S) x``. While one source is active that equals x,
and while several are it is a beamformer followed by a Wiener gain. Stationary noise adds a known
multiple of the identity to S. Its residual is divided among the sources by their activity.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from streambss._kernels.jit import jit_kernel, jit_subroutine
from streambss._kernels.simd import larger, smaller
from streambss._kernels.simd_tiles import (
    F32,
    SUBTILE_COUNT,
    TILE_BINS,
    allocate_subtiles,
    allocate_tiles,
    as_tiles,
    get_subtiles,
    smooth_bins,
    sqrt_bins,
    sum_bins,
    to_complex,
    to_float32,
)
from streambss.block import Array
from streambss.room import cacgmm, hermitian
from streambss.room.activity import Activity
from streambss.room.features import POWER_FLOOR
from streambss.room.noise import NoiseModel

# An initial variance is this fraction of the tile's prior, plus the rest of the bin's posterior.
PRIOR_FRACTION = 0.25
# A tile's prior is this fraction of its mean posterior, plus the rest of the mixture weight.
TILE_FRACTION = 0.7
# A source's recent power is added to its initial variance with one of these weights. Modeling
# reverberation helps separation, but learning should rest on each frame's own evidence.
SEPARATION_REVERB_WEIGHT = 0.7
LEARNING_REVERB_WEIGHT = 0.1
RECENT_POWER_SECONDS = 0.125
# Multiplicative updates of the variances. A third would gain 0.1 dB.
VARIANCE_STEP_COUNT = 2
# Above these tiles, 4 kHz, the sources differ enough for one update.
MULTI_STEP_TILES = 8
# A source with a lower mean variance in a tile is left out of it.
MIN_MEAN_VARIANCE = 1e-3
# A frame with a lower mixture weight is discounted in learning. Otherwise, in bins where a source
# has no power, it would learn the covariance of a source that is active at the same time.
RELIABLE_MIXTURE_WEIGHT = 0.5


class OutputRouting(NamedTuple):
    """The sources that each output sums, and the modeled microphone at which it images them.

    Attributes
    ----------
    membership : bool ndarray of shape (outputs, sources)
    references : ndarray of shape (outputs,)
    """

    membership: Array
    references: Array


class WienerEstimate(NamedTuple):
    """The result of `filter_frames`.

    Attributes
    ----------
    variances : ndarray of shape (frames, sources, tiles, TILE_BINS)
        Relative to each bin's power.
    spectra : complex ndarray of shape (frames, outputs, bins)
    error_power : ndarray of shape (frames, outputs)
        The posterior variance of `spectra`, summed over the bins.
    observed, expected : ndarray of shape (sources, tiles, microphones, microphones, TILE_BINS)
        The packed sums of ``v inv(S) x x^H inv(S)`` and of ``v inv(S)``. Their difference is the
        gradient of the log-likelihood with respect to R.
    """

    variances: Array
    spectra: Array
    error_power: Array
    observed: Array
    expected: Array


def filter_frames(
    directions: Array,
    power: Array,
    noise: NoiseModel,
    covariances: Array,
    activity: Activity,
    recent_power: Array,
    hop_seconds: float,
    routing: OutputRouting | None = None,
) -> WienerEstimate:
    """Estimate the sources' variances, and then either separate or accumulate statistics.

    With `routing`, `spectra` and `error_power` are computed; without it, `observed` and `expected`.
    `recent_power`, (sources, tiles, TILE_BINS), is updated in place.
    """
    reverb_weight = SEPARATION_REVERB_WEIGHT if routing else LEARNING_REVERB_WEIGHT
    routing = routing or OutputRouting(np.zeros((0, len(covariances)), bool), np.zeros(0, int))
    variances, spectra, error_power, observed, expected = _filter_tiles(
        directions,
        power,
        noise.power,
        noise.residual_gain,
        covariances,
        activity.likelihoods,
        activity.weights,
        activity.presence * F32(reverb_weight),
        np.minimum(activity.weights / F32(RELIABLE_MIXTURE_WEIGHT), 1) ** 2,
        recent_power,
        math.exp(-hop_seconds / RECENT_POWER_SECONDS),
        routing.membership,
        routing.references,
    )
    spectra = spectra.reshape(*spectra.shape[:2], power[0].size)
    return WienerEstimate(variances, spectra, error_power, observed, expected)


def combine_estimates(estimates: Sequence[WienerEstimate]) -> WienerEstimate:
    """Return the estimates for consecutive ranges of frames as one."""
    variances, spectra, error_power, observed, expected = zip(*estimates, strict=True)
    return WienerEstimate(
        np.concatenate(variances),
        np.concatenate(spectra),
        np.concatenate(error_power),
        reduce(np.add, observed),
        reduce(np.add, expected),
    )


@jit_kernel
def _filter_tiles(
    directions: Array,
    power: Array,
    noise_power: Array,
    noise_gain: float,
    covariances: Array,
    likelihoods: Array,
    mixture_weights: Array,
    reverb_weights: Array,
    learning_weights: Array,
    recent_power: Array,
    decay: float,
    membership: Array,
    references: Array,
) -> tuple[Array, Array, Array, Array, Array]:
    """Return the fields of `WienerEstimate`. x is the unit-norm direction, so v is relative."""
    source_count, tile_count, size = covariances.shape[:3]
    frame_count = len(directions)
    output_count = len(membership)
    variances = np.empty((frame_count, source_count, tile_count, TILE_BINS), F32)
    spectra = np.zeros((frame_count, output_count, tile_count, TILE_BINS), np.complex64)
    error_power = np.zeros((frame_count, output_count))
    learned_count = 0 if output_count else source_count
    observed = np.zeros((learned_count, tile_count, size, size, TILE_BINS), F32)
    expected = np.zeros((learned_count, tile_count, size, size, TILE_BINS), F32)

    # The workspace of one tile.
    tile_variances = allocate_tiles((source_count,))
    fractions = allocate_tiles((2,))  # Each bin's fraction of the tile's power, and its reciprocal.
    noise_variance = allocate_tiles((1,))
    prior = np.empty(source_count, F32)
    active = np.empty(source_count, np.int64)  # The indices of the sources in this tile.
    # The workspace of one subtile.
    inverse = allocate_subtiles((size, size))  # S, and then inv(S)
    outer = allocate_subtiles((size, size))  # y y^H
    pivots = allocate_subtiles((size,))
    y = allocate_subtiles((2, size))  # inv(S) x
    image = allocate_subtiles((2, size))  # The reference's column of an output's sum of v R
    scratch = allocate_subtiles((2, size))

    recent = as_tiles(recent_power)
    for b in range(tile_count):
        has_noise = sum_bins(as_tiles(noise_power)[b]) > 0
        for t in range(frame_count):
            tile_power = sum_bins(as_tiles(power)[t, b])
            fractions[0] = larger(to_float32(as_tiles(power)[t, b] / tile_power), 1e-20)
            fractions[1] = 1 / fractions[0]
            _initialize_variances(
                as_tiles(likelihoods)[t, b], mixture_weights[t], prior, tile_variances
            )
            if has_noise:
                noise_ratio = as_tiles(noise_power)[b] / as_tiles(power)[t, b]
                noise_variance[0] = smaller(noise_ratio, 1e8) / size
            active_count = 0
            active_prior = 0.0
            for k in range(source_count):
                is_present = reverb_weights[t, k] > 0
                if is_present:
                    reverb = smaller(to_float32(recent[k, b] / tile_power) * fractions[1], 100)
                    tile_variances[k] += reverb_weights[t, k] * reverb
                if is_present and sum_bins(tile_variances[k]) > MIN_MEAN_VARIANCE * TILE_BINS:
                    active[active_count] = k
                    active_count += 1
                    active_prior += prior[k]
                else:
                    tile_variances[k] = 0
            if active_count + has_noise > 1:
                step_count = VARIANCE_STEP_COUNT if b < MULTI_STEP_TILES else 1
            else:  # The filter of a single source does not depend on its variance.
                step_count = int(output_count == 0)

            # `step_count` passes update the variances, and a last one writes the results.
            for step in range(step_count + 1):
                for p in range(SUBTILE_COUNT):
                    r = get_subtiles(as_tiles(covariances), p)
                    v = get_subtiles(tile_variances, p)
                    fraction = get_subtiles(fractions, p)[0]
                    for n in range(active_count):
                        hermitian.add_scaled(v[active[n]], r[active[n], b], inverse, n == 0)
                    for i in range(size if has_noise else 0):
                        inverse[i, i] += get_subtiles(noise_variance, p)[0]
                    hermitian.invert_matrix(inverse, pivots, scratch)
                    x = get_subtiles(as_tiles(directions)[t, b], p)
                    hermitian.multiply_vector(inverse, x, y)
                    if step < step_count or not output_count:
                        hermitian.compute_outer(y, outer)
                    for n in range(active_count):
                        k = active[n]
                        if step < step_count:
                            ratio = hermitian.compute_product_trace(r[k, b], outer)
                            ratio /= larger(
                                hermitian.compute_product_trace(r[k, b], inverse), 1e-12
                            )
                            v[k] = larger(v[k] * ratio, 1e-8) * fraction
                        elif not output_count:
                            weight = learning_weights[t, k] * v[k]
                            observed_sum = get_subtiles(as_tiles(observed)[k, b], p)
                            hermitian.add_scaled(weight, outer, observed_sum)
                            expected_sum = get_subtiles(as_tiles(expected)[k, b], p)
                            hermitian.add_scaled(weight, inverse, expected_sum)
                    for m in range(output_count if step == step_count else 0):
                        member_count = 0
                        member_prior = 0.0
                        for n in range(active_count):
                            k = active[n]
                            if membership[m, k]:
                                hermitian.copy_column(r[k, b], references[m], scratch)
                                hermitian.add_scaled(v[k], scratch, image, member_count == 0)
                                member_count += 1
                                member_prior += prior[k]
                        if member_count and has_noise:
                            gain = noise_gain * member_prior / active_prior
                            image[0, references[m]] += gain * get_subtiles(noise_variance, p)[0]
                        if member_count:
                            magnitude = sqrt_bins(fraction) * np.sqrt(tile_power)
                            get_subtiles(as_tiles(spectra), p)[t, m, b] = to_complex(
                                _dot_real(image, y) * magnitude,
                                _dot_imaginary(image, y) * magnitude,
                            )
                        if 0 < member_count < active_count:
                            hermitian.multiply_vector(inverse, image, scratch)
                            error = image[0, references[m]] - _dot_real(image, scratch)
                            error_power[t, m] += max(sum_bins(error * fraction), 0) * tile_power
                # A variance from one bin alone would overfit, so it is smoothed over frequency.
                for n in range(active_count if step < step_count else 0):
                    smoothed = smooth_bins(tile_variances[active[n]])
                    tile_variances[active[n]] = smaller(smoothed * fractions[1], 1e8)
            for k in range(source_count):
                as_tiles(variances)[t, k, b] = tile_variances[k]
                recent[k, b] = (
                    decay * recent[k, b]
                    + (1 - decay) * tile_variances[k] * as_tiles(power)[t, b]
                    + POWER_FLOOR
                )
    return variances, spectra, error_power, observed, expected


@jit_subroutine
def _initialize_variances(likelihoods: Array, weights: Array, prior: Array, out: Array) -> None:
    """Write one tile's `prior` and initial variances, given the frame's mixture `weights`."""
    for step in range(3):
        for k in range(len(out)):
            prior[k] = (
                TILE_FRACTION / TILE_BINS * sum_bins(out[k]) + (1 - TILE_FRACTION) * weights[k]
                if step
                else weights[k]
            )
        cacgmm.compute_posterior(likelihoods, prior, 1.0, out)
    for k in range(len(out)):
        out[k] = (1 - PRIOR_FRACTION) * out[k] + PRIOR_FRACTION * prior[k]


@jit_subroutine
def _dot_real(a: Array, b: Array) -> Array:
    """Return the real part of ``a^H b``."""
    result = a[0, 0] * b[0, 0] + a[1, 0] * b[1, 0]
    for i in range(1, len(a[0])):
        result += a[0, i] * b[0, i] + a[1, i] * b[1, i]
    return result


@jit_subroutine
def _dot_imaginary(a: Array, b: Array) -> Array:
    """Return the imaginary part of ``a^H b``."""
    result = a[0, 0] * b[1, 0] - a[1, 0] * b[0, 0]
    for i in range(1, len(a[0])):
        result += a[0, i] * b[1, i] - a[1, i] * b[0, i]
    return result
