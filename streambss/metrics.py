"""Measures of how well known sources were recovered.

Outputs come in any order, sign and scale, so each metric pairs them with the sources first.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment

from streambss.block import Array
from streambss.errors import InputError

__all__ = ["isi", "isi_per_output", "match", "psnr", "si_sdr", "symbol_error_rate"]


def _to_decibels(numerator: Array, denominator: Array) -> Array:
    tiny = np.finfo(float).tiny
    return 10 * (np.log10(np.maximum(numerator, tiny)) - np.log10(np.maximum(denominator, tiny)))


def isi_per_output(transfer: ArrayLike) -> Array:
    """Return the interference in each output in dB (eq. 18 of the max-abs paper).

    `transfer` is ``components_ @ mixing``, (outputs, sources), for sources of unit variance.
    Outputs are paired with sources one to one, so of two outputs that take the same source, one
    scores above 0 dB. Rows of zeros, the outputs with no source, are left out.
    """
    power = np.asarray(transfer, dtype=float) ** 2
    power = power[power.any(axis=1)]
    if not 0 < len(power) <= power.shape[1]:
        raise InputError(f"ISI needs 1 to {power.shape[1]} live outputs, but has {len(power)}")
    pairs = linear_sum_assignment(power / power.sum(axis=1, keepdims=True), maximize=True)
    target_power = power[pairs]
    power[pairs] = 0
    return _to_decibels(power.sum(axis=1), target_power)


def isi(transfer: ArrayLike) -> float:
    """Return the mean of `isi_per_output` (eq. 17)."""
    return float(isi_per_output(transfer).mean())


def match(sources: ArrayLike, outputs: ArrayLike) -> Array:
    """Return, for each source, the output that resembles it, fitted to it in scale and offset.

    Both arguments are (samples, k), with at least as many outputs as sources. The result has the
    shape of `sources`.
    """
    truth, estimates = np.asarray(sources, dtype=float), np.asarray(outputs, dtype=float)
    if (
        not (truth.ndim == estimates.ndim == 2 and len(truth) == len(estimates))
        or estimates.size < truth.size
    ):
        raise InputError(
            "sources and outputs must be (samples, k), of one length and with an output for each "
            f"source, but have shapes {truth.shape} and {estimates.shape}"
        )
    mean = truth.mean(axis=0)
    estimates = _normalize_columns(estimates)
    correlations = np.abs(_normalize_columns(truth).T @ estimates)
    estimates = estimates[:, linear_sum_assignment(correlations, maximize=True)[1]]
    return estimates * ((truth - mean) * estimates).sum(axis=0) + mean


def _normalize_columns(columns: Array) -> Array:
    columns = columns - columns.mean(axis=0)
    norms = np.linalg.norm(columns, axis=0)
    return columns / np.where(norms > 0, norms, 1)


def si_sdr(sources: ArrayLike, outputs: ArrayLike) -> Array:
    """Return each source's scale-invariant signal-to-distortion ratio in dB, after `match`."""
    truth = np.asarray(sources, dtype=float)
    fitted = match(truth, outputs)
    # Explained over unexplained power is the same whichever of the two is projected on the other.
    return _to_decibels(fitted.var(axis=0), (truth - fitted).var(axis=0))


def psnr(sources: ArrayLike, outputs: ArrayLike) -> Array:
    """Return each source's peak signal-to-noise ratio in dB (eq. 16). A picture is a column."""
    truth = np.asarray(sources, dtype=float)
    error = truth - match(truth, outputs)
    return _to_decibels((truth**2).max(axis=0), (error**2).mean(axis=0))


def symbol_error_rate(symbols: ArrayLike, outputs: ArrayLike) -> float:
    """Return the fraction of symbols for which the nearest level is the wrong one (eq. 15)."""
    truth = np.asarray(symbols, dtype=float)
    # A least-squares fit shrinks noisy outputs, so restore the symbols' own spread.
    spread = truth.std(axis=0) * np.sqrt(len(truth))
    received = _normalize_columns(match(truth, outputs)) * spread + truth.mean(axis=0)
    levels = np.unique(truth)
    decided = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, received)]
    return float((decided != truth).mean())
