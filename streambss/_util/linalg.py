"""Linear transforms under a covariance matrix."""

from functools import cache

import numpy as np

from streambss.block import Array


@cache
def _get_ones(length: int) -> Array:
    return np.ones(length)


def sum_rows(matrix: Array) -> Array:
    """Return ``matrix.sum(axis=1)``. For a small matrix, a product is several times as fast."""
    sums: Array = matrix.dot(_get_ones(matrix.shape[1]))
    return sums


def compute_output_variances(unmixing: Array, covariance: Array) -> Array:
    """Return the diagonal of ``unmixing @ covariance @ unmixing.T``."""
    return abs(sum_rows(unmixing.dot(covariance) * unmixing))


def normalize_unmixing(unmixing: Array, covariance: Array) -> Array:
    """Return `unmixing` with each row scaled to an output of unit variance."""
    variances = compute_output_variances(unmixing, covariance)
    return np.asarray(unmixing / np.sqrt(variances + 1e-30)[:, None])


def whiten_unmixing(unmixing: Array, covariance: Array) -> Array:
    """Return the matrix nearest to `unmixing` whose outputs are white (symmetric whitening)."""
    unmixing = normalize_unmixing(unmixing, covariance)
    values, vectors = np.linalg.eigh(unmixing @ covariance @ unmixing.T)
    return np.asarray(vectors / np.sqrt(np.maximum(values, 1e-14)) @ vectors.T @ unmixing)


def compute_mixing(unmixing: Array, covariance: Array) -> Array:
    """Return the least-squares matrix from the outputs to the channels, (channels, outputs)."""
    cross_covariance = unmixing @ covariance
    output_covariance = cross_covariance @ unmixing.T
    # Diagonal loading, because rows of `unmixing` may be zero.
    loaded_diagonal = output_covariance.diagonal() * (1 + 1e-14) + 1e-300
    output_covariance.flat[:: len(output_covariance) + 1] = loaded_diagonal
    return np.asarray(np.linalg.solve(output_covariance, cross_covariance).T)
