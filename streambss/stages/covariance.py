"""Stage 1: the running mean and covariance."""

import math

import numpy as np

from streambss.block import Array
from streambss.stages.imputation import ChannelPredictor
from streambss.stages.stage import HalfLife, Stage, check_half_life
from streambss.stages.transform import LinearTransform
from streambss.stages.windows import MIN_WINDOW_SAMPLES, Window, WindowCollector

# Within this many samples of the start, a far quieter window shows that the samples before it were
# a startup transient: quieter by the first factor in all channels, or by the second in one.
STARTUP_SAMPLES, TRANSIENT_POWER_RATIOS = 2048, (10, 50)


class Covariance(Stage):
    """The running mean and covariance. Its output is the input minus the mean.

    Parameters
    ----------
    half_life : float or "auto"
        The number of samples after which a sample has half its weight. With "auto", samples are
        forgotten only when a refiner finds that the mixing has changed.
    highpass : float or None
        Learn from a copy that is filtered at this frequency, in cycles per sample.

    Attributes
    ----------
    matrix, centre : ndarray of shape (channels, channels) and (channels,)
        The covariance and the mean of the filtered copy, up to the last window.
    weight : float
        The effective number of samples behind them.
    learned_count : int
        The number of samples in all windows so far.
    """

    def __init__(self, half_life: HalfLife = "auto", *, highpass: float | None = None) -> None:
        check_half_life(half_life)
        self.half_life, self.highpass = half_life, highpass

    def allocate_state(self, channel_count: int) -> None:
        self.channel_count = channel_count
        self.collector = WindowCollector(channel_count, self.highpass, self.get_predictor)
        self.transform = LinearTransform(np.eye(channel_count), np.zeros(channel_count))
        self.centre, self.matrix = np.zeros(channel_count), np.zeros((channel_count, channel_count))
        self.weight, self.learned_count = 0.0, 0
        self._predictor: ChannelPredictor | None = None

    def get_settings(self) -> dict[str, object]:
        return {"half_life": self.half_life, "highpass": self.highpass}

    @property
    def half_life_samples(self) -> float:
        return math.inf if self.half_life == "auto" else self.half_life

    def plan_window(self) -> tuple[float, int]:
        return min(self.weight, self.half_life_samples / 4), 0

    def learn_window(self, window: Window) -> None:
        if self.learned_count <= STARTUP_SAMPLES and 2 * window.length >= MIN_WINDOW_SAMPLES:
            variances = window.covariance.diagonal()
            ratios = self.matrix.diagonal()[variances > 0] / variances[variances > 0]
            if (
                len(ratios)
                and np.greater((ratios.min(), ratios.max()), TRANSIENT_POWER_RATIOS).any()
            ):
                self.discount(0)
        self.learned_count += window.length
        self.discount(0.5 ** (window.length / self.half_life_samples))
        self.add_moments(window.length, window.mean, window.covariance, window.unfiltered_mean)

    def add_moments(self, weight: float, centre: Array, matrix: Array, mean: Array) -> None:
        """Pool the moments of `weight` other samples with those so far."""
        self.weight += weight
        if (fraction := weight / self.weight) < 1:
            shift = centre - self.centre
            matrix = (1 - fraction) * self.matrix + fraction * (
                matrix + (1 - fraction) * shift * shift[:, None]
            )
            centre, mean = self.centre + fraction * shift, self.mean + fraction * (mean - self.mean)
        self.centre, self.matrix, self._predictor = centre, matrix, None
        self.transform = LinearTransform(self.unmixing, mean)

    def discount(self, factor: float) -> None:
        """Multiply the weight of all samples so far by `factor`."""
        self.weight *= factor

    def get_predictor(self) -> ChannelPredictor:
        """Return the predictor of failed channels under the current moments."""
        self._predictor = self._predictor or ChannelPredictor(self.mean, self.matrix)
        return self._predictor
