"""Stage 2: whitening, or projection on the strongest principal components.

"Blind source separation in the presence of weak sources" shows that the first m components span the
m strong sources, and that the weak sources then act as noise.
"""

import numpy as np

from streambss.block import Array
from streambss.errors import InputError
from streambss.stages.covariance import Covariance
from streambss.stages.noise_floor import NOISE_MARGIN, compute_noise_edge, estimate_sensor_noise
from streambss.stages.stage import Stage
from streambss.stages.transform import LinearTransform
from streambss.stages.validation import SourceCount, check_source_count
from streambss.stages.windows import Window

# A direction with this fraction of the channels' own variance is rounding error, even in float32.
RANK_TOLERANCE = 1e-12
# The least ratio of adjacent eigenvalues that is a gap. Well-mixed equal sources stay below it.
MIN_EIGENVALUE_GAP = 20.0
# The current source count is favoured by this factor, so that it does not alternate.
GAP_HYSTERESIS = 2.0
# A full-rank transform is kept until its outputs' moments are this far from white.
WHITENESS_TOLERANCE = 0.01
# Quantization is noise only in a channel whose variance is this many squared steps. Otherwise the
# steps are the levels of a discrete source.
MIN_QUANTIZED_VARIANCE = 64
# A cast to integers truncates, which gives up to this multiple of the noise of rounding.
TRUNCATION_FACTOR = 2.5


class Whitener(Stage):
    """Uncorrelated outputs of unit variance, which change as little as possible between windows.

    Parameters
    ----------
    n_sources : int, "auto" or None
        Keep the strongest m directions, or those above the gap in the eigenvalues, or all that are
        above the noise floor.
    covariance : Covariance, optional
        The stage before.

    Attributes
    ----------
    is_live : ndarray of shape (outputs,)
        The outputs that carry signal. The others are zeros.
    rank : int
        The number of directions that carry signal, which may exceed the number of outputs.
    noise : ndarray of shape (channels,)
        The variance of each channel's sensor noise, or 0 if that is unknown.
    pending_count : int
        The samples that have been learned from since the transform was last checked.
    """

    def __init__(self, n_sources: SourceCount = None, covariance: Covariance | None = None) -> None:
        check_source_count(n_sources)
        self.n_sources, self.covariance = n_sources, covariance or Covariance()

    def allocate_state(self, channel_count: int, width: int | None = None) -> None:
        width = width or (
            channel_count if self.n_sources in (None, "auto") else int(self.n_sources)
        )
        if width > channel_count:
            raise InputError(
                f"{width} sources need as many channels, but there are {channel_count}"
            )
        if not self.covariance.channel_count:
            self.covariance.allocate_state(channel_count)
        self.channel_count, self.collector = channel_count, self.covariance.collector
        self.transform = LinearTransform(np.zeros((width, channel_count)), np.zeros(channel_count))
        self.is_live, self.noise = np.zeros(width, bool), np.zeros(channel_count)
        self.rank = self.pending_count = 0

    def attach_to(self, earlier: Stage) -> bool:
        if isinstance(earlier, Covariance):
            self.covariance = self._select_earlier(self.covariance, earlier)
        return isinstance(earlier, Covariance)

    def get_settings(self) -> dict[str, object]:
        return {"n_sources": self.n_sources, **self.covariance.get_settings()}

    @property
    def basis(self) -> Array:
        """The live rows of the matrix."""
        return self.unmixing[self.is_live]

    def plan_window(self) -> tuple[float, int]:
        return self.covariance.plan_window()

    def learn_window(self, window: Window, interval: float = 0) -> None:
        """Update the covariance, and then the transform if `interval` samples have accumulated."""
        self.covariance.learn_window(window)
        self.pending_count += window.length
        # For very wide input, the eigenvectors would otherwise cost more than the covariance.
        if self.pending_count >= min(
            max(self.channel_count**2 / 32, interval), self.covariance.weight / 2
        ):
            self.update_transform()

    def estimate_noise(self, samples: Array) -> None:
        """Estimate `noise` with zero-mean (channels, samples), unless a count is set."""
        if self.n_sources is None:
            self.noise = estimate_sensor_noise(
                self.covariance.matrix, self.covariance.weight, samples
            )
        self.update_transform()

    def update_transform(self) -> None:
        """Make the transform whiten the current covariance."""
        matrix, mean, self.pending_count = self.covariance.matrix, self.covariance.mean, 0
        previous, width = self.unmixing, len(self.is_live)
        if self.rank == width == self.channel_count and self.is_live.all() and not self.noise.any():
            errors = (
                previous.dot(matrix).dot(previous.T) - np.eye(width),
                previous.dot(mean - self.mean),
            )
            if max(np.abs(error).max() for error in errors) < WHITENESS_TOLERANCE:
                return
        basis, self.rank = self.compute_basis(matrix, mean, self.covariance.weight)
        # Eigenvectors change sign and order, so the basis is rotated to be nearest the previous
        # outputs (orthogonal Procrustes). An output that was not live is aimed at its own channel.
        std = np.sqrt(matrix.diagonal())[:width]
        channel_rows = np.eye(*previous.shape) / np.where(std > 0, std, 1)[:, None]
        overlap = np.where(self.is_live[:, None], previous, channel_rows) @ (matrix @ basis.T)
        priorities = np.where(self.is_live, 2 + np.linalg.norm(overlap, axis=1), std > 0)
        self.is_live = np.argsort(np.argsort(-priorities, kind="stable")) < len(basis)
        left, _, right = np.linalg.svd(overlap[self.is_live])
        unmixing = np.zeros_like(previous)
        unmixing[self.is_live] = left @ right @ basis
        self.transform = LinearTransform(unmixing, mean)

    def compute_basis(self, matrix: Array, mean: Array, sample_count: float) -> tuple[Array, int]:
        """Return the rows that whiten the kept directions of `matrix`, and its signal rank."""
        # Each channel is divided by its own noise floor, so that its unit has no effect.
        variances, steps = matrix.diagonal(), self.collector.screener.quantization_steps**2
        is_quantized = self.covariance.matrix.diagonal() > MIN_QUANTIZED_VARIANCE * steps
        floor = (
            np.maximum(self.noise, np.where(is_quantized, steps / 12, 0))
            + RANK_TOLERANCE * variances
        )
        precision = np.finfo(np.float32 if self.collector.has_float32 else np.float64).eps
        floor = np.maximum(floor, precision**2 * (variances + mean**2))
        gains = np.where(variances > 0, 1 / np.sqrt(floor + 1e-300), 0)
        values, vectors = np.linalg.eigh(matrix * gains * gains[:, None])
        values, rows = values[::-1], vectors.T[::-1] * gains
        threshold = NOISE_MARGIN * compute_noise_edge(len(values), sample_count)
        if not ((values > TRUNCATION_FACTOR * threshold) & (values < 100 * threshold)).any():
            threshold *= TRUNCATION_FACTOR  # There is a gap above it.
        basis = rows[values > threshold] / np.sqrt(values[values > threshold, None])
        count = len(self.is_live)
        if len(basis) <= (1 if self.n_sources == "auto" else count):
            return basis, len(basis)
        rotation, strengths, _ = np.linalg.svd(basis @ matrix, full_matrices=False)
        if self.n_sources == "auto":
            count = min(count, self._count_above_gap(strengths**2))
        return rotation.T[:count] @ basis, len(basis)

    def _count_above_gap(self, eigenvalues: Array) -> int:
        ratios = eigenvalues[:-1] / eigenvalues[1:]
        if 0 < (count := self.is_live.sum()) < len(eigenvalues):
            ratios[count - 1] *= GAP_HYSTERESIS
        return int(ratios.argmax()) + 1 if ratios.max() > MIN_EIGENVALUE_GAP else len(eigenvalues)
