"""The report's two charts with axes, as SVG images."""

import io
from typing import Any

import numpy as np

from streambss.block import Array
from streambss.errors import import_optional

ACCENT_COLOR = "#0b6bcb"
GREY_COLOR = "#9aa5b1"
# Eigenvalues further below the largest are rounding, and would flatten the rest of the chart.
MIN_EIGENVALUE_RATIO = 1e-12


def _create_axes(xlabel: str, ylabel: str) -> Any:
    figure = import_optional("matplotlib.figure", "report").Figure(figsize=(5.6, 2.9))
    figure.subplots_adjust(left=0.13, right=0.96, bottom=0.17, top=0.97)
    axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e4e7eb")
    return axes


def _render_svg(axes: Any) -> bytes:
    axes.legend(frameon=False)
    image = io.BytesIO()
    # With no date and no random names, the same recording gives the same page.
    with import_optional("matplotlib", "report").rc_context({"svg.hashsalt": "streambss"}):
        axes.figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return image.getvalue()


def plot_eigenvalues(values: Array, kept_count: int) -> bytes:
    axes = _create_axes("Principal component", "Power (dB)")
    decibels = 10 * np.log10(np.maximum(values / (values[0] or 1), MIN_EIGENVALUE_RATIO))
    numbers = np.arange(1, len(values) + 1)
    axes.plot(numbers[:kept_count], decibels[:kept_count], "o", color=ACCENT_COLOR, ms=4)
    axes.plot(numbers[kept_count:], decibels[kept_count:], "o", color=GREY_COLOR, ms=4)
    axes.axvline(kept_count + 0.5, color=ACCENT_COLOR, linestyle="--", label=f"{kept_count} kept")
    axes.locator_params(axis="x", integer=True)
    return _render_svg(axes)


def plot_convergence(samples: Array, records: Array, samplerate: float | None) -> bytes:
    """Each row of `records` is the best, median and worst interference, and the outputs settled."""
    time = samples / (samplerate or 1)
    best, median, worst, settled = records.T
    axes = _create_axes("Seconds" if samplerate else "Samples", "Estimated interference (dB)")
    if np.isfinite(median).any():
        axes.fill_between(
            time, best, worst, color=ACCENT_COLOR, alpha=0.15, label="best to worst output"
        )
        axes.plot(time, median, ".-", color=ACCENT_COLOR, ms=3, label="median")
    else:
        axes.step(time, settled, where="post", color=ACCENT_COLOR, label="settled")
        axes.set_ylabel("Outputs")
        axes.locator_params(axis="y", integer=True)
    if len(time):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.set_xlim(10 ** np.floor(np.log10(time[0])), 10 ** np.floor(np.log10(time[-1]) + 1))
    return _render_svg(axes)
