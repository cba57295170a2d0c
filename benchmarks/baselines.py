"""The methods that streambss is measured against. Each returns an unmixing matrix."""

import warnings

import numpy as np
from sklearn.decomposition import FastICA


def fit_fastica(samples, n_sources=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ica = FastICA(n_sources, random_state=0)
        return ica.fit(samples).components_


def fit_picard(samples, n_sources=None):
    from picard import picard as solve

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        whitening, rotation, _ = solve(
            samples.T, n_components=n_sources, ortho=False, extended=True, random_state=0
        )
    return rotation @ whitening


def compute_whitening(samples):
    values, vectors = np.linalg.eigh(np.cov(samples.T))
    return vectors / np.sqrt(values) @ vectors.T


def compute_max_abs_cost(outputs):
    """Eq. 8 of the max-abs paper, for (outputs, samples) centred on their mid-range."""
    return np.ptp(outputs, axis=-1).sum(axis=0) / 2


def _select_hull_points(points, directions):
    """Return the columns of (2, n) that can be the largest in any of the directions."""
    radii = np.square(points).sum(axis=0)
    extremes = points[
        :, np.abs(directions[:: 2 * (1 + len(directions) // 24)] @ points).argmax(axis=1)
    ]
    return points[:, radii >= 0.999 * np.abs(directions @ extremes).max(axis=1).min() ** 2]


def fit_published_rotation(samples, sweeps=8, first_step=10.0, *, pruned=False):
    """Algorithm 1 of the max-abs paper, vectorised over its grid of angles.

    A pair that finds no improvement is left as it is, which the printed algorithm forgets.
    `pruned` gives the same result sooner, for when it is not the algorithm's speed that is
    measured.
    """
    outputs = np.array(samples.T, order="C")
    rotation, step = np.eye(len(outputs)), np.radians(first_step)
    for _ in range(sweeps):
        angles = np.arange(0, np.pi, step)
        cos, sin = np.cos(angles), np.sin(angles)
        rotations = np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)
        for pair in map(list, zip(*np.triu_indices(len(outputs), 1), strict=True)):
            points = (
                _select_hull_points(outputs[pair], rotations.reshape(-1, 2))
                if pruned
                else outputs[pair]
            )
            trials = (rotations.reshape(-1, 2) @ points).reshape(len(angles), 2, -1)
            best = np.maximum(trials.max(axis=2), -trials.min(axis=2)).sum(axis=1).argmin()
            outputs[pair], rotation[pair] = (
                rotations[best] @ outputs[pair],
                rotations[best] @ rotation[pair],
            )
        step /= 1.5
    return rotation


def fit_published(samples, *, pruned=False):
    """The max-abs paper's whole method: whitening, then Algorithm 1."""
    white = compute_whitening(samples)
    return fit_published_rotation((samples - samples.mean(axis=0)) @ white.T, pruned=pruned) @ white


def fit_volume(samples, steps=1500):
    """Subgradient ascent on the log of eq. 7 from the whitening map, keeping the best iterate."""
    white = compute_whitening(samples)
    data = samples @ white.T
    unmixing = best = np.eye(data.shape[1])
    best_value = -np.inf
    for step in range(steps):
        outputs = unmixing @ data.T
        spans = data[outputs.argmax(axis=1)] - data[outputs.argmin(axis=1)]
        ranges = (unmixing * spans).sum(axis=1)
        value = np.linalg.slogdet(unmixing)[1] - np.log(ranges).sum()
        if value > best_value:
            best_value, best = value, unmixing
        gradient = np.linalg.inv(unmixing).T - spans / ranges[:, None]
        unmixing = unmixing + 0.3 / np.sqrt(1 + step) * gradient
        unmixing /= np.linalg.norm(unmixing, axis=1, keepdims=True)
    return best @ white


def fit_sobi(samples, lags=50):
    """Whitening, then Jacobi rotations that diagonalise the lagged covariances together."""
    white = compute_whitening(samples)
    data = (samples - samples.mean(axis=0)) @ white.T
    lagged = np.array([data[k:].T @ data[:-k] for k in range(1, lags + 1)])
    lagged, rotation = lagged + lagged.mT, np.eye(len(white))
    for _ in range(100):
        largest = 0.0
        for pair in map(list, zip(*np.triu_indices(len(white), 1), strict=True)):
            i, j = pair
            spread = lagged[:, i, i] - lagged[:, j, j] + 2j * lagged[:, i, j]
            angle = np.angle((spread**2).sum()) / 4
            turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
            lagged[:, pair], rotation[pair] = turn @ lagged[:, pair], turn @ rotation[pair]
            lagged[:, :, pair] = lagged[:, :, pair] @ turn.T
            largest = max(largest, abs(angle))
        if largest < 1e-6:
            break
    return rotation @ white
