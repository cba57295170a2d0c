"""Estimation of each channel's own noise, below which no direction holds a source."""

import numpy as np

from streambss.block import Array

# A direction holds signal if it has this multiple of the variance that noise reaches by chance.
NOISE_MARGIN = 2.0
# With few spare channels, the fitted noise absorbs most of a weak source. What remains of that is
# 1.2 to 2 times the chance level, so the noise eigenvalues must then be within this factor of it.
STRICT_NOISE_MARGIN = 1.1
# With fewer samples, weak sources cannot be distinguished from a noise floor. More are not needed.
MIN_TEST_SAMPLES, MAX_TEST_SAMPLES = 1024, 8192


def compute_noise_edge(channel_count: int, sample_count: float) -> float:
    """Return the largest sample eigenvalue of unit white noise (Marchenko and Pastur)."""
    return float((1 + np.sqrt(channel_count / max(sample_count, 1))) ** 2)


def estimate_sensor_noise(covariance: Array, sample_count: float, samples: Array) -> Array:
    """Return each channel's noise variance, or zeros unless spare channels prove a noise floor.

    Divided by their noise, in any units, the channels have the covariance of the sources plus the
    identity. Weak sources can imitate that, so the floor must also be flat, and Gaussian in the
    zero-mean `samples`, of shape (channels, samples). `covariance` is of `sample_count` samples.
    """
    noise, is_varying = np.zeros(len(covariance)), covariance.diagonal() > 0
    if 4 <= is_varying.sum() <= sample_count / 2 and samples.shape[1] >= MIN_TEST_SAMPLES:
        fitted = _fit_factor_model(covariance[np.ix_(is_varying, is_varying)], sample_count)
        if fitted and _is_gaussian_noise(
            fitted[1] @ samples[is_varying, :MAX_TEST_SAMPLES], sample_count
        ):
            noise[is_varying] = fitted[0]
    return noise


def _fit_factor_model(covariance: Array, sample_count: float) -> tuple[Array, Array] | None:
    """Return the noise variances and the rows that whiten the noise, or None for a poor fit."""
    channel_count, std = len(covariance), np.sqrt(covariance.diagonal())
    correlation = covariance / np.outer(std, std)
    edge = compute_noise_edge(channel_count, sample_count)
    # What the other channels cannot predict of a channel is at least its noise.
    correlation += 1e-11 * np.eye(channel_count)
    noise = (
        1 / np.linalg.inv(correlation).diagonal() * sample_count / (sample_count - channel_count)
    )
    values, vectors = np.linalg.eigh(correlation / np.sqrt(np.outer(noise, noise)))
    count = int((values > NOISE_MARGIN * edge).sum())
    spare_count = channel_count - count
    has_few_spares = spare_count < 3 * count + 16
    # With fewer spare channels the model fits any covariance. Without a gap it truncates weak
    # sources.
    if not count or spare_count**2 <= channel_count + count:
        return None
    if values[spare_count] < NOISE_MARGIN * values[spare_count - 1] and has_few_spares:
        return None
    basis = vectors[:, spare_count:] * np.sqrt(noise)[:, None]
    for _ in range(30):
        # One power step on the sources' subspace, then the noise that explains the residual.
        scale = np.sqrt(noise)[:, None]
        subspace = np.linalg.qr(correlation @ (basis / scale**2) / scale)[0]
        basis, rows = subspace * scale, subspace / scale
        shared = correlation @ rows
        residuals = 1 - 2 * np.vecdot(basis, shared) + np.vecdot(basis @ (rows.T @ shared), basis)
        previous, noise = (
            noise,
            residuals.clip(1e-14) / (1 - np.vecdot(subspace, subspace)).clip(0.01),
        )
        if np.abs(noise / previous - 1).max() < 0.02:
            break
    values, vectors = np.linalg.eigh(correlation / np.sqrt(np.outer(noise, noise)))
    max_noise_value = (STRICT_NOISE_MARGIN if has_few_spares else NOISE_MARGIN) * edge
    if values[spare_count - 1] > max_noise_value or values[0] * NOISE_MARGIN * edge**2 < 1:
        return None
    if values[spare_count] < 4 * NOISE_MARGIN * edge and has_few_spares:
        return None
    rows = vectors[:, :spare_count].T / np.sqrt(values[:spare_count, None] * noise) / std
    return noise * std**2, rows


def _is_gaussian_noise(white: Array, sample_count: float) -> bool:
    """Return True if rows whitened on `sample_count` samples are Gaussian, with one spectrum."""
    count, length = white.shape
    # Mardia's kurtosis, which is the sum of the kurtoses of the sources that are mixed in them.
    radii = np.square(white).sum(axis=0)
    kurtosis = (np.mean(radii**2) / radii.mean() ** 2 * count - count - 2) * count
    if abs(kurtosis) > 4 * np.sqrt(8 * count * (count + 2) / length) + 4 * count**2 / sample_count:
        return False
    lagged = white[:, 1:] @ white[:, :-1].T / radii.sum() * count
    return bool(
        np.ptp(np.linalg.eigvalsh(lagged + lagged.T)) / 2 < 0.1 + 4 * np.sqrt(count / length)
    )
