"""A table's sample rate, from a time column or from the settings above the samples."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np

from streambss.block import Array
from streambss.io.columns import EPOCH_SECONDS_RANGE, INDEX_NAME, TIME_NAME, normalize_name

SECONDS_PER_UNIT = {
    r"s|secs?|seconds?": 1.0,
    r"ms|msecs?|millis(econds?)?": 1e-3,
    r"[uµμ]s|[uµμ]secs?|micros(econds?)?": 1e-6,
    r"ns|nsecs?|nanos(econds?)?": 1e-9,
    r"min(ute)?s?": 60.0,
    r"h|hours?": 3600.0,
}
SECONDS_PER_DAY = 86_400
SPREADSHEET_DAY_RANGE = (30_000, 60_000)
TIME_OF_DAY = re.compile(r"(?<![\d:+-])(?:(\d+):)?(\d\d?):(\d\d(?:\.\d+)?)")
# The groups are a unit in brackets, the number, and a unit after it.
SETTING_VALUE = r"\W{0,3}(?:[(\[](\w+)[)\]])?[^\d\n.]{0,8}?(\d*[.,]?\d+(?:e[-+]?\d+)?) ?(\w*)"
RATE_KEYS = (
    r"sampl\w*[ _]?(?:rate|freq\w*)|(?:update|data|scan) rate|\bsampling(?=:)|\bfs\b|\bsrate"
    r"|^(?=\d+\n(?:.*\n)?Frame: Sub Frame)"  # Motion capture exports give the rate with no key.
)
INTERVAL_KEYS = r"sampl\w*[ _]?(?:interval|period)|^\W*interval|delta[ _]?[xt]\b|increment"
# A declared rate is the nominal one, and is preferred if the measured rate is this close to it.
RATE_TOLERANCE = 0.03
# A program timestamps the samples of one packet at most this far apart.
MAX_UNPACKING_SECONDS = 5e-4


def parse_seconds(cells: Iterable[object], unit: float | None) -> Array:
    """Convert times to seconds, or to NaN. With no `unit`, they contain a time of day."""
    seconds = []
    for cell in cells:
        text, value = str(cell).replace(",", "."), np.nan
        if isinstance(cell, np.datetime64 | np.timedelta64):
            value = float(np.subtract(cell, np.zeros_like(cell)) / np.timedelta64(1, "s"))
        elif unit:
            with suppress(ValueError):
                value = float(text) * unit
        elif match := TIME_OF_DAY.search(text):
            value = 3600 * int(match[1] or 0) + 60 * int(match[2]) + float(match[3])
        seconds.append(value)
    times = np.array(seconds, float)
    if not unit:  # Continue past midnight.
        times[np.isfinite(times)] = np.unwrap(times[np.isfinite(times)], period=SECONDS_PER_DAY)
    return times


def _parse_time_unit(unit: str) -> float | None:
    matches = (value for key, value in SECONDS_PER_UNIT.items() if re.fullmatch(key, unit.lower()))
    return next(matches, None)


def infer_time_unit(times: Array, name: str, unit: str) -> float | None:
    """Return the seconds per unit of a numeric clock, if its name, unit or magnitude shows it."""
    name = normalize_name(name)
    if seconds := _parse_time_unit(name.rpartition(" ")[2]) or _parse_time_unit(unit):
        return seconds
    # The horizontal axis of an oscilloscope or a logger is time.
    is_time = TIME_NAME.search(name) or re.fullmatch(r"x( ?(value|axis))?", name)
    times = times[np.isfinite(times)]
    median_time, median_step = np.median(times), np.median(np.abs(np.diff(times)))
    for seconds in (1, 1e-3, 1e-6, 1e-9):
        if EPOCH_SECONDS_RANGE[0] < median_time * seconds < EPOCH_SECONDS_RANGE[1]:
            return seconds if is_time or not INDEX_NAME.search(name) else None
    # A spreadsheet counts days since 1900. In seconds, such a start would not have such a step.
    is_day_count = SPREADSHEET_DAY_RANGE[0] < median_time < SPREADSHEET_DAY_RANGE[1]
    if is_day_count and ("date" in name or 0 < median_step < 2 / SECONDS_PER_DAY):
        return SECONDS_PER_DAY
    # Integer steps could be in any unit.
    return 1.0 if is_time and median_step < 1 and (times % 1 > 0).any() else None


def measure_samplerate(segments: Sequence[Array]) -> float | None:
    """Fit a rate to times in seconds, which may be rounded, jittered, packetised or paused."""
    steps = np.concatenate([np.empty(0), *map(np.diff, segments)])
    steps = steps[np.isfinite(steps)]
    if len(rises := np.sort(steps[steps > 0])) < 2:
        return None
    # A step that is far longer than nearly all others is a pause, and not the end of a packet.
    max_step = 3 * rises[-min(max(3, len(steps) // 500), len(rises))]
    if max_step < MAX_UNPACKING_SECONDS and rises[rises <= max_step].sum() < rises.sum() / 100:
        max_step = rises[-1]  # The packets are so long that all their ends were taken for pauses.
    steps = steps[np.abs(steps) <= max_step]
    median_step = np.median(steps)
    regular = steps[steps < 1.5 * median_step]
    is_even = len(regular) > 0.9 * len(steps) and 2 * regular.sum() > steps.sum()
    if is_even and steps.min() > median_step / 2:
        max_step = 1.5 * median_step  # A longer step then means lost samples.
    covariance = row_variance = residual = 0.0
    for segment in segments:
        valid = np.flatnonzero(np.isfinite(segment))
        pauses = np.flatnonzero(np.abs(np.diff(segment[valid])) > max_step * np.diff(valid)) + 1
        for run in (run for run in np.split(valid, pauses) if len(run) > 1):
            rows, times = run - run.mean(), segment[run] - segment[run[0]]
            times -= times.mean()
            covariance += float(rows @ times)
            row_variance += float(rows @ rows)
            residual += np.sum((times - rows * (rows @ times) / (rows @ rows)) ** 2)
    # The rows of a packet share their jitter, so the error is far above the standard error.
    if covariance <= 0 or (error := 0.5 * np.sqrt(residual * row_variance) / covariance) >= 0.1:
        return None
    rate = row_variance / covariance
    rounded = (float(f"{rate:.{digits}g}") for digits in range(3, 8))
    return next(value for value in rounded if abs(value - rate) <= max(error, 1e-6) * rate)


def find_declared_samplerate(
    preamble: list[list[str]], other_rows: list[list[str]]
) -> float | None:
    """Return the rate in a setting such as "Sample Rate = 250 Hz", given the cells of each line."""
    # A value may also be below its key.
    pairs = [
        pair for above, below in pairwise(preamble) for pair in zip(above, below, strict=False)
    ]
    text = "\n".join(": ".join(filter(None, row)) for row in [*preamble, *other_rows, *pairs])
    for keys in (RATE_KEYS, INTERVAL_KEYS):
        match = re.search(f"(?:{keys}){SETTING_VALUE}", text, re.IGNORECASE | re.MULTILINE)
        if match and 0 < (value := float(match[2].replace(",", "."))) < np.inf:
            unit = match[1] or match[3]
            if keys == RATE_KEYS:
                return value * {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9}.get(unit[:1], 1)
            return float(f"{1 / (value * (_parse_time_unit(unit) or 1)):.6g}")
    return None


def choose_samplerate(measured: float | None, declared: float | None) -> float | None:
    """Return the declared rate, unless the measured one contradicts it."""
    if measured is None or declared is None:
        return measured or declared
    # An interval may be declared with few digits, so an integer measured rate is preferred to it.
    is_close = abs(declared / measured - 1) < RATE_TOLERANCE
    return (
        declared if is_close and (declared.is_integer() or not measured.is_integer()) else measured
    )
