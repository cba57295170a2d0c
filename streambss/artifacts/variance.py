"""How much of each channel's variance the corrections have removed."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from streambss._util.state import Stateful
from streambss.artifacts.montage import compute_type_scales
from streambss.block import Array


class RemovedVariance(Stateful):
    """Running sums of the input and of the correction under each name, for each channel.

    The name None stands for the sum of all corrections. Gaps do not count.
    """

    def __init__(self, sensor_types: Sequence[str], names: Sequence[str]) -> None:
        self._sensor_types, self._names = list(sensor_types), [None, *names]
        channel_count = len(sensor_types)
        # Each channel's first value is subtracted, since an offset would cost precision.
        self._origins = np.full(channel_count, np.nan)
        # The count, the sum and the sum of squares.
        self._input_sums = np.zeros((3, channel_count))
        # The sum, the sum of squares, and the sum of products with the input.
        self._correction_sums = np.zeros((len(self._names), 3, channel_count))

    def add_samples(self, samples: Array, corrections: Mapping[str, Array]) -> None:
        is_valid = np.isfinite(samples)
        if np.isnan(self._origins).any():
            firsts = samples[is_valid.argmax(axis=0), np.arange(samples.shape[1])]
            is_new = np.isnan(self._origins) & is_valid.any(axis=0)
            self._origins = np.where(is_new, firsts, self._origins)
        centred, ones = samples - self._origins, np.ones(len(samples))
        counts = np.full(samples.shape[1], len(samples))
        if not is_valid.all():
            centred[~is_valid], counts = 0, is_valid.sum(axis=0)
            corrections = {name: np.where(is_valid, each, 0) for name, each in corrections.items()}
        self._input_sums += [counts, ones @ centred, _sum_products(centred, centred)]
        for name, correction in corrections.items():
            sums = [
                ones @ correction,
                *(_sum_products(correction, x) for x in (correction, centred)),
            ]
            self._correction_sums[[0, self._names.index(name)]] += sums
        for first, second in combinations(corrections.values(), 2):
            self._correction_sums[0, 1] += 2 * _sum_products(first, second)

    def _compute_variances(self, name: str | None) -> tuple[Array, Array, Array]:
        """Return the variances of the input and of a correction, and the fall that it causes."""
        counts = self._input_sums[0].clip(1)
        _, input_mean, input_power = self._input_sums / counts
        mean, power, product = self._correction_sums[self._names.index(name)] / counts
        variance = (power - mean**2).clip(0)
        fall = 2 * (product - mean * input_mean) - variance
        return (input_power - input_mean**2).clip(0), variance, fall

    def compute_removed_fraction(self, name: str | None, is_counted: Array) -> float:
        """Return the fall in the counted channels' variance, with sensor types scaled alike."""
        variances, _, falls = self._compute_variances(name)
        weights = is_counted / compute_type_scales(self._sensor_types, variances) ** 2
        total = weights @ variances
        return float(weights @ falls / total) if total > 0 else 0.0

    def find_most_changed_channel(self, name: str | None) -> tuple[int, float] | None:
        """Return the channel with the largest relative correction and its fall in variance."""
        variances, changes, falls = self._compute_variances(name)
        if not changes.any():
            return None
        # The correction of a flat channel is relative to the correction itself.
        divisors = np.where(variances > 0, variances, np.where(changes > 0, changes, 1))
        channel = int(np.argmax(changes / divisors))
        return channel, float(falls[channel] / divisors[channel])


def _sum_products(first: Array, second: Array) -> Array:
    return np.asarray(np.einsum("tc,tc->c", first, second))
