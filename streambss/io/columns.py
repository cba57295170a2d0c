"""Classification of columns as signals or companions, for tables, EDF and LSL.

A column that behaves like a clock, a counter, a code or a slow level is a companion. Unless that is
certain, it is a signal after all if its jumps also occur in the other signals, as those of a square
wave or a spike train do in a mixture.
"""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from streambss.block import Array

CLOCK, COUNTER, AXIS, MARKER, LEVEL = "clock", "counter", "axis", "marker", "slow level"
CONSTANT, EMPTY, TEXT, UNCORRELATED = "constant", "mostly empty", "text", "uncorrelated"

#: Matches the whole name of a column that holds codes rather than measurements.
CODES = re.compile(
    r"(status|trig(ger)?|trg|marker|event|label|class|stim?|counter)s?([ _]?(channel|code|id))?"
    r"[ _\d]*",
    re.IGNORECASE,
)
# These match whole words in the result of `normalize_name`.
TIME_NAME = re.compile(
    r"\b(t|dt|sec(ond)?s?|[mun]s|millis|micros|elapsed|epoch|date"
    r"|\w*(time|zeit)(stamp|stempel)?s?)\b"
)
INDEX_NAME = re.compile(r"\b(n|no|nr|id|idx|index|row|frames?|samples?|count|ticks?|unnamed)\b")
AXIS_NAME = re.compile(r"\b(wave ?(number|length)|freq(uency)?|shift|depth|energy|ppm|nm)s?\b")
STATE_NAME = re.compile(
    r"\b(mark(er)?|trig(ger)?|event|status|state|flag|label|class|batt(ery)?|quality|(raw)?cq"
    r"|checksum|crc)s?\b"
)

# Seconds since 1970, or since 1904 as LabVIEW counts them, in the years of digital recorders.
EPOCH_SECONDS_RANGE = (6e8, 5e9)
# With fewer steps, a signal could look like anything by chance, so only names are used.
MIN_STEP_COUNT = 8
#: A sensor that is read at a quarter of the row rate has a relative change rate below this.
SELDOM = 0.3
CHANGE_RATE_WINDOW_ROWS = 128
# The most distinct values of a marker, and of class labels that are numbered consecutively.
MAX_MARKER_LEVELS, MAX_CLASS_COUNT = 8, 32
# A clock advances within this many rows, however much its timestamps jitter.
MAX_JITTER_ROWS = 32
# Rows averaged on each side of a jump: one for smooth signals, more for noisy ones.
JUMP_WINDOW_ROWS = (1, 8)
MAX_REFERENCE_COLUMNS = 32


def normalize_name(name: str) -> str:
    """Return the words of a column name in lower case: "LedState_2" gives "led state"."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W\d_]+", spaced)).lower()


def find_companions(
    segments: Sequence[Array], names: Sequence[str] | None, *, aside: bool = False
) -> dict[int, str]:
    """Return the classification of each column that is not a signal, by column index.

    `segments` are (rows, columns) arrays of consecutive rows from across a recording, with NaN for
    gaps. `aside` means that the main signals are elsewhere, so no column needs to be a signal.
    """
    column_count = segments[0].shape[1]
    separator = np.full((1, column_count), np.nan)
    values = np.concatenate([part for rows in segments for part in (rows, separator)])[:-1].T.copy()
    values[np.isinf(values)] = np.nan
    steps = np.diff(values)
    words = list(map(normalize_name, names or [""] * column_count))
    reasons = _classify_by_behaviour(values, steps, words, aside)

    # Class labels and states can coincide with jumps in the signals, and are still not mixed in.
    codes = [index for index in range(column_count) if _is_numbered_code(values[index])]
    codes = codes if 2 * len(codes) <= column_count else []
    reasons |= {
        index: MARKER for index in codes if index not in reasons and _is_white(values[index])
    }
    uncertain = [
        index
        for index, reason in reasons.items()
        if reason not in (EMPTY, AXIS)
        and (np.abs(steps[index]) > 0).any()
        and not _is_certain(values[index], reason, words[index])
    ]
    signals = [index for index in range(column_count) if index not in reasons]
    references = signals if aside or len(signals) > 1 else signals + uncertain
    for index in _find_mixed(
        steps, [index for index in uncertain if index not in codes], references
    ):
        del reasons[index]
    if len(reasons) == column_count and not aside:
        # Something must be separated: the uncertain columns, or else the constant ones.
        constants = [index for index, reason in reasons.items() if reason == CONSTANT]
        for index in [index for index in uncertain if _find_jumps(steps[index]).any()] or constants:
            del reasons[index]
    reasons |= dict.fromkeys(_find_uncorrelated(values, steps, reasons), UNCORRELATED)
    for index in _find_dead_sensors(reasons, words):
        del reasons[index]
    return dict(sorted(reasons.items()))


def _classify_by_behaviour(
    values: Array, steps: Array, words: list[str], aside: bool
) -> dict[int, str]:
    """Classify each column of the (columns, rows) `values`, without testing for mixing."""
    value_counts, step_counts = np.isfinite(values).sum(axis=1), np.isfinite(steps).sum(axis=1)
    # A slower sensor, or an event's details, fill only scattered rows.
    is_sparse = value_counts * 20 < value_counts.max()
    is_sparse |= step_counts * 2 < np.minimum(value_counts, step_counts.max())
    reasons = dict.fromkeys(np.flatnonzero(is_sparse).tolist(), EMPTY)
    for index in np.flatnonzero(~is_sparse).tolist():
        if reason := _classify_ramp(values[index], steps[index], words[index], index == 0):
            reasons[index] = reason
            # Some programs list a slower sensor beside a clock of its own, and both end early.
            if value_counts[index] < 0.9 * value_counts.max():
                has_same_gaps = (np.isnan(values) == np.isnan(values[index])).all(axis=1)
                reasons = dict.fromkeys(np.flatnonzero(has_same_gaps).tolist(), EMPTY) | reasons
    rates = {
        index: _compute_change_rate(row) for index, row in enumerate(steps) if index not in reasons
    }
    max_rate = 1.0 if aside else max(rates.values(), default=0) or 1
    for index, rate in rates.items():
        if reason := _classify_levels(values[index], steps[index], rate / max_rate, words[index]):
            reasons[index] = reason
    return reasons


def _compute_change_rate(steps: Array) -> float:
    """Return the fraction of non-zero steps in the most active windows, which ignores silence."""
    is_change = np.abs(steps[np.isfinite(steps)]) > 0
    if len(is_change) < 2 * CHANGE_RATE_WINDOW_ROWS:
        return float(is_change.sum() / max(len(is_change), 1))
    windows = is_change[len(is_change) % CHANGE_RATE_WINDOW_ROWS :]
    rates = windows.reshape(-1, CHANGE_RATE_WINDOW_ROWS).mean(axis=1)
    return float(max(np.quantile(rates, 0.95, method="lower"), is_change.mean()))


def _classify_ramp(values: Array, steps: Array, name: str, is_first: bool) -> str | None:
    """Detect an axis, a counter or a clock. The last two may wrap, stall, skip or be reset."""
    is_change = np.abs(steps) > 0
    if not len(changes := steps[is_change]):
        return None
    median_step = np.median(changes)
    even_fraction = np.mean(np.abs(changes - median_step) <= abs(median_step) / 50)
    is_rising, is_time = np.mean(changes < 0) < 0.05, bool(TIME_NAME.search(name))
    if len(changes) < MIN_STEP_COUNT:
        is_ramp = (is_rising or even_fraction == 1) and bool(is_time or INDEX_NAME.search(name))
    else:
        # Part of a slow wave rises too, but its slope changes smoothly, whereas a clock's jitters.
        is_curved = np.abs(np.diff(changes)).mean() * 10 < np.abs(changes - median_step).mean()
        # A counter modulo 4 takes its median step three times in four.
        is_ramp = even_fraction > 0.7 or (is_rising and not is_curved)
        # It wraps only to its minimum, unlike a sawtooth that is mixed with something else.
        progress = values * np.sign(median_step)
        restarts = progress[1:][is_change][changes * median_step < 0] - np.nanmin(progress)
        tolerance = max(0.1 * (np.nanmax(progress) - np.nanmin(progress)), abs(median_step))
        is_ramp &= len(restarts) < 2 or np.mean(restarts <= tolerance) > 0.8
        long_steps = values[MAX_JITTER_ROWS:] - values[:-MAX_JITTER_ROWS]
        long_steps = long_steps[np.isfinite(long_steps)]
        if len(long_steps) > (0 if is_time else 4 * MAX_JITTER_ROWS):
            is_ramp |= np.mean(long_steps > 0) > 0.98 and not is_curved
        is_monotonic = 2 * len(changes) > np.isfinite(steps).sum() and not np.ptp(np.sign(changes))
        is_axis = AXIS_NAME.search(name) or (not is_ramp and (is_first or not is_curved))
        if is_monotonic and is_axis and not is_time:
            return AXIS
        is_ramp |= is_monotonic and is_time
    if not is_ramp:
        return None
    return COUNTER if median_step % 1 == 0 and even_fraction > 0.7 and not is_time else CLOCK


def _classify_levels(values: Array, steps: Array, relative_rate: float, name: str) -> str | None:
    """Detect a marker, a constant or a slow level, given the relative change rate."""
    values = values[np.isfinite(values)]
    counts = np.unique(values, return_counts=True)[1]
    if CODES.fullmatch(name):
        return MARKER
    if len(values) <= MIN_STEP_COUNT:
        return None
    if len(counts) == 1:
        return CONSTANT
    has_few_levels = len(counts) <= MAX_MARKER_LEVELS and len(values) >= MAX_MARKER_LEVELS**2
    # A sensor that is read at half the row rate is zero-stuffed, or never changes twice running.
    is_change = np.abs(steps) > 0
    is_held = np.sum(is_change[1:] & is_change[:-1]) < is_change.sum() / 20
    is_slow = relative_rate < SELDOM * (2 if is_held or counts.max() > 0.7 * len(values) else 1)
    if has_few_levels or is_slow or STATE_NAME.search(name):
        return MARKER if len(counts) == 2 or counts.max() > 0.9 * len(values) else LEVEL
    return None


def _is_numbered_code(values: Array) -> bool:
    """Return True for a few integers that start at 0 or 1, and use half of their range."""
    levels = np.unique(values[np.isfinite(values)])
    is_few = 1 < len(levels) <= MAX_CLASS_COUNT and len(values) >= MAX_MARKER_LEVELS**2
    return is_few and levels[0] in (0, 1) and levels[-1] <= 2 * len(levels) and not any(levels % 1)


def _is_white(values: Array) -> bool:
    """Return True if there is no autocorrelation at lags 2 and 3. Time steps have some at lag 1."""
    centred = values[np.isfinite(values)] - np.nanmean(values)
    limit = 4 * (centred @ centred) / np.sqrt(len(centred))  # four standard errors
    return all(abs(centred[lag:] @ centred[:-lag]) < limit for lag in (2, 3))


def _is_certain(values: Array, reason: str, name: str) -> bool:
    """Return True if a companion's classification holds even if it leaks into the signals."""
    steps, values = np.diff(values), values[np.isfinite(values)]
    if reason == COUNTER and np.mean(np.abs(steps[np.abs(steps) > 0]) == 1) > 0.7:
        return True
    if reason in (CLOCK, COUNTER):
        is_named = any(pattern.search(name) for pattern in (TIME_NAME, INDEX_NAME, CODES))
        return is_named or bool(np.median(values) > EPOCH_SECONDS_RANGE[0])
    if not (CODES.fullmatch(name) or STATE_NAME.search(name)):
        return False
    # A trigger on an analogue input is noisy, but stays near a few levels.
    counts = np.sort(np.histogram(values - values.min(), 64)[0])
    has_few_levels = counts[-MAX_MARKER_LEVELS:].sum() > 0.9 * len(values) or len(values) < 64
    return bool(has_few_levels or _compute_change_rate(steps) < SELDOM)


def _find_jumps(steps: Array) -> Array:
    """Return +1 or -1 where a step deviates from the median step, and 0 elsewhere."""
    median_step = np.nanmedian(steps)
    deviations = np.nan_to_num(steps - median_step)
    return np.asarray(np.sign(deviations) * (np.abs(deviations) > abs(median_step) / 50))


def _find_mixed(steps: Array, candidates: list[int], references: list[int]) -> set[int]:
    """Return the `candidates` whose jumps also occur in the other `references`."""
    references = references[:: -(-len(references) // MAX_REFERENCE_COLUMNS) or 1]
    if not candidates or not references:
        return set()
    scaled = np.nan_to_num(steps[references] - np.nanmedian(steps[references], 1, keepdims=True))
    # Clip, so that a single glitch in all columns is no evidence.
    for row in scaled:
        row[:] = np.clip(row / (np.median(np.abs(row[row != 0])) if row.any() else 1), -10, 10)
    mixed = set[int]()
    for window in JUMP_WINDOW_ROWS:
        # The sum of `window` rows after each step, minus the sum of as many before it.
        weights = window - np.abs(np.arange(1 - window, window))
        rises = np.array([np.convolve(row, weights)[window - 1 :][: len(row)] for row in scaled])
        rises -= rises.mean(axis=1, keepdims=True)
        for index in set(candidates) - mixed:
            if _test_jumps(_find_jumps(steps[index]), rises[np.array(references) != index], window):
                mixed.add(index)
    return mixed


def _test_jumps(jumps: Array, rises: Array, window: int) -> bool:
    """Return True if the (columns, rows) `rises` follow `jumps`, by Hotelling's test."""
    row_count, rows = len(jumps), np.flatnonzero(jumps)
    if len(rows) < 4 or not len(rises):
        return False
    jump_fraction, rows = len(rows) / row_count, rows[:: -(-len(rows) // 1000)]
    precision = np.linalg.pinv(rises @ rises.T / row_count, 1e-9, hermitian=True)

    def compute_effects(lag: int) -> Array:
        """Return each jump's squared Mahalanobis size in the rises, `lag` rows later."""
        signed = rises[:, (rows + lag) % row_count] * jumps[rows]
        return np.asarray(signed.mean(axis=1) @ precision @ signed)

    effects = compute_effects(0)
    effect = min(effects.mean(), 2 * np.median(effects))
    if effect * len(rows) < 2 * len(rises) + 25 or effect < 0.25:
        return False
    # A response to a marker, or a hum in phase with a counter, also has an effect at other lags.
    lagged = [
        compute_effects(sign * window * lag).mean() for sign in (-1, 1) for lag in range(2, 8)
    ]
    is_dense = window == 1 and effect * jump_fraction > 0.25
    return bool(is_dense or effect > 4 * np.quantile(lagged, 0.7))


def _find_uncorrelated(values: Array, steps: Array, reasons: dict[int, str]) -> list[int]:
    """Return the checksums and time steps: non-negative white noise that no other column shares."""
    signals = [index for index in range(len(values)) if index not in reasons]
    candidates = [
        index
        for index in signals
        if np.sum(np.abs(steps[index]) > 0) >= MAX_MARKER_LEVELS**2
        and np.nanmin(values[index]) >= 0
        and _is_white(values[index])
    ]
    if not 0 < 2 * len(candidates) <= len(signals) > 2:
        return []
    scaled = np.nan_to_num(steps[signals])
    scaled /= np.linalg.norm(scaled, axis=1, keepdims=True).clip(np.finfo(float).tiny)
    correlations = np.abs(scaled[np.isin(signals, candidates)] @ scaled.T)
    # Five standard errors of the differenced noise. Each column also correlates with itself.
    match_counts = np.sum(correlations > 5 * np.sqrt(1.5 / steps.shape[1]), axis=1)
    return [index for index, count in zip(candidates, match_counts, strict=True) if count <= 1]


def _find_dead_sensors(reasons: dict[int, str], words: list[str]) -> list[int]:
    """Return the failed sensors: named like the signals, or constant and between two of them."""
    signals = {index for index in range(len(words)) if index not in reasons}
    stem_counts = Counter(words[index] for index in signals if words[index])
    return [
        index
        for index, reason in reasons.items()
        if reason in (CONSTANT, UNCORRELATED)
        and not STATE_NAME.search(words[index])
        and (
            stem_counts[words[index]] or (reason == CONSTANT and {index - 1, index + 1} <= signals)
        )
    ]
