"""Separated sources that are removed by number."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streambss.artifacts.bad_channels import (
    MIN_ISOLATION_RATIO,
    ChannelModel,
    find_isolated_channels,
)
from streambss.artifacts.montage import Montage
from streambss.block import Array
from streambss.matrix.separator import Separator
from streambss.stages.imputation import ChannelPredictor


@dataclass(frozen=True, eq=False)
class SourceSubspace:
    """Some outputs of a separator. Removing them subtracts ``(x - mean) @ unmixing.T @ mixing.T``.

    Attributes
    ----------
    indices : tuple of int
    unmixing : ndarray of shape (len(indices), channels)
    mixing : ndarray of shape (channels, len(indices))
    mean : ndarray of shape (channels,)
    covariance : ndarray of shape (channels, channels)
    is_fitted_to_input : bool
        The separator was fitted to the stream that is cleaned, so it models any faults in it.
    """

    indices: tuple[int, ...]
    unmixing: Array
    mixing: Array
    mean: Array
    covariance: Array
    is_fitted_to_input: bool

    @classmethod
    def from_separator(
        cls, separator: Separator, indices: Sequence[int], *, is_fitted_to_input: bool = False
    ) -> SourceSubspace:
        rows = list(indices)
        return cls(
            tuple(rows),
            separator.components_[rows],
            separator.mixing_[:, rows],
            separator.mean_,
            separator.covariance_,
            is_fitted_to_input,
        )

    def estimate_artifact(self, samples: Array) -> Array:
        """Return the sources' part of `samples`, of shape (samples, channels). NaN is a gap."""
        if (is_gap := np.isnan(samples)).any():
            predictor = ChannelPredictor(self.mean, self.covariance)
            samples = predictor.impute_samples(np.where(is_gap, self.mean, samples), is_gap)
        return np.asarray((samples - self.mean) @ self.unmixing.T @ self.mixing.T)

    def create_channel_model(self, montage: Montage) -> ChannelModel:
        """Return the model with which faults are kept out of the estimate of the sources.

        A source that is confined to one channel may be that channel's fault, which is to be
        removed. So such a channel is not monitored.
        """
        rms = np.sqrt(np.diag(self.covariance))
        magnitudes = np.abs(self.mixing.T) / np.where(rms > 0, rms, np.inf)
        is_isolated = find_isolated_channels(magnitudes, 0, MIN_ISOLATION_RATIO)
        has_own_source = is_isolated[is_isolated.sum(axis=1) == 1].any(axis=0)
        padding = 0, len(montage.names) - len(rms)
        is_monitored = montage.is_writable & np.pad(~has_own_source, padding)
        is_unusable = np.zeros_like(is_monitored)
        return ChannelModel("", np.nan, np.pad(self.covariance, padding), is_monitored, is_unusable)
