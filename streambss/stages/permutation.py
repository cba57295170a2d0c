"""Matching the sources of two solutions, so that outputs keep their index and sign."""

from typing import NamedTuple

import numpy as np

from streambss._util.linalg import compute_mixing, normalize_unmixing
from streambss.block import Array

# Two mixing columns are one source if their squared cosine exceeds this (18 degrees).
MIN_SAME_SOURCE_COSINE = 0.9


class Matching(NamedTuple):
    """For each new source: the index of the old one that it replaces, or -1, and their cosine."""

    old_indices: Array
    cosines: Array

    @property
    def is_same_source(self) -> Array:
        return np.asarray(self.cosines**2 > MIN_SAME_SOURCE_COSINE)


def match_columns(old: Array, new: Array, basis: Array) -> Matching:
    """Pair the columns of two mixing matrices greedily, by their angles under `basis`."""
    old, new = (
        basis @ each / (np.linalg.norm(basis @ each, axis=0) + 1e-300) for each in (old, new)
    )
    cosines = new.T @ old
    scores, matching = np.abs(cosines), Matching(np.full(len(cosines), -1), np.zeros(len(cosines)))
    for _ in range(min(scores.shape)):
        row, column = divmod(int(scores.argmax()), scores.shape[1])
        matching.old_indices[row], matching.cosines[row] = column, cosines[row, column]
        scores[row] = scores[:, column] = -1
    return matching


def assign_indices(preferred: Array, width: int) -> Array:
    """Return `preferred` with each negative entry replaced by the lowest unused index."""
    is_free, indices = np.ones(width, bool), preferred.copy()
    is_free[preferred[preferred >= 0]] = False
    indices[preferred < 0] = np.flatnonzero(is_free)[: np.count_nonzero(preferred < 0)]
    return indices


def rank_outputs(unmixing: Array, covariance: Array) -> Array:
    """Return each output's rank by the strength of its source in the channels, strongest first."""
    strengths = np.linalg.norm(
        compute_mixing(normalize_unmixing(unmixing, covariance), covariance), axis=0
    )
    return np.argsort(np.argsort(-strengths, kind="stable"))
