"""Arrays as SVG path data. Labels stay in the HTML, where they are escaped as text."""

from collections.abc import Iterable

import numpy as np

from streambss.block import Array

# The coordinate system of every path: about one unit per pixel horizontally, and finer vertically.
WIDTH = 1000
HEIGHT = 100
# Spectra show this range below their peak; lower levels are noise in most recordings.
SPECTRUM_RANGE_DB = 60
# Lower bins lie in the main lobe of the window around 0 Hz.
FIRST_SPECTRUM_BIN = 2


def _draw_line(x: Array, heights: Array) -> str:
    """Return a line through `heights`, from 0 to 1, that is interrupted at each NaN."""
    is_finite = np.isfinite(heights)
    commands = np.where(np.r_[False, is_finite[:-1]], " ", "M")[is_finite].tolist()
    y = np.rint((1 - heights[is_finite]) * HEIGHT).astype(int).tolist()
    return "".join(
        map("{}{:g},{}".format, commands, x[is_finite].round(1).tolist(), y, strict=True)
    )


def draw_envelopes(*envelopes: tuple[Array, Array], step_count: int = WIDTH) -> list[str]:
    """Return a path for each pair of (minima, maxima), all on one vertical scale."""
    values = np.array([np.column_stack(pair) for pair in envelopes], float)
    if (length := values.shape[1]) > step_count:
        edges = np.arange(step_count) * length // step_count
        minima = np.fmin.reduceat(values[..., 0], edges, 1)
        maxima = np.fmax.reduceat(values[..., 1], edges, 1)
        values = np.stack([minima, maxima], axis=2)
    values[np.isinf(values)] = np.nan
    bottom, top = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
    heights = (values - bottom) / (top - bottom) if top > bottom else values * 0 + 0.5
    x = np.arange(values.shape[1]).repeat(2) * WIDTH / values.shape[1]
    return [_draw_line(x, envelope.ravel()) for envelope in heights]


def draw_spectrum(power: Array, reference: Array | None = None) -> str:
    """Return the power in dB, on a logarithmic frequency axis up to half the sample rate.

    The top of the scale is the peak of `reference`, or else of `power`.
    """
    if not (power := power[FIRST_SPECTRUM_BIN:]).any():
        return ""
    peak = (power if reference is None else reference[FIRST_SPECTRUM_BIN:]).max()
    decibels = 10 * np.log10(np.maximum(power / peak, 10 ** (-SPECTRUM_RANGE_DB / 10)))
    positions = np.log(1 + np.arange(len(power)) / FIRST_SPECTRUM_BIN)
    return _draw_line(WIDTH * positions / positions[-1], 1 + decibels / SPECTRUM_RANGE_DB)


def compute_frequency_ticks(bin_count: int, samplerate: float) -> list[tuple[float, str]]:
    """Return (position from 0 to 1, label) for round frequencies on the axis of `draw_spectrum`."""
    lowest, highest = samplerate / 2 * FIRST_SPECTRUM_BIN / (bin_count - 1), samplerate / 2
    decades = 10 ** np.arange(np.floor(np.log10(lowest)), np.log10(highest))
    return [
        (
            float(np.log(frequency / lowest) / np.log(highest / lowest)),
            f"{frequency / 1000:g}k" if frequency >= 1000 else f"{frequency:g}",
        )
        for frequency in np.outer(decades, [1, 3]).ravel()
        if lowest <= frequency <= highest
    ]


def draw_grid(positions: Iterable[float]) -> str:
    vertical_lines = "".join(f"M{WIDTH * position:.0f},0v{HEIGHT}" for position in positions)
    return f"M0,{HEIGHT // 2}h{WIDTH}{vertical_lines}"


def draw_spans(spans: Iterable[Array]) -> str:
    """Return a bar over every column that some (start, end) span, from 0 to 1, overlaps."""
    is_covered = np.zeros(WIDTH + 2, int)
    for start, end in spans:
        if end > 0 and start < 1:
            is_covered[1 + int(WIDTH * max(start, 0)) : 2 + int(WIDTH * end)] = 1
    is_covered[-1] = 0
    edges = np.flatnonzero(np.diff(is_covered)).reshape(-1, 2).tolist()
    return "".join(f"M{start},0H{end}v{HEIGHT}H{start}z" for start, end in edges)


def draw_bars(weights: Array) -> str:
    """Return a bar for each channel, up or down from the middle. A bar is one unit wide."""
    heights = np.rint(-HEIGHT / 2 * weights / (np.abs(weights).max() or 1)).astype(int).tolist()
    return "".join(f"M{index}.5,{HEIGHT // 2}v{height}" for index, height in enumerate(heights))
