"""Detection of a text table's delimiter, its row of names and its first sample."""

import io
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streambss.block import Array
from streambss.errors import InputError
from streambss.io.formats.table_cells import (
    EMPTY,
    MALFORMED,
    MISSING,
    NUMBER,
    WORD,
    Cells,
    decode_text,
    match_texts,
)
from streambss.io.formats.table_rows import COMMENT_PREFIXES, RowBatch, TableLayout
from streambss.io.formats.tabular import UNIT_PATTERN

# In order of preference: a comma may also be a decimal mark, and a space may be padding.
DELIMITERS = ("\t", ";", "|", ",", " ")
BYTE_ORDER_MARK = "\xef\xbb\xbf"
MAX_HEAD_LINES, MAX_BODY_LINES = 10_000, 200
# This many consecutive rows of one form are samples, even if they lack columns.
MIN_RUN_ROWS = 8
# The most lines above the header that may look like samples.
MAX_SETTING_ROWS = 64
SETTING_PATTERN = re.compile(r'([^:=]*)[:=]\s*[\d"\[{]')
# A setting that lists the columns, such as `"columns": ["a", "b"]` or `labels: a b`.
NAME_LIST_PATTERN = re.compile(
    r"""(?:column|label|name|field)s?["']?\s*[:=]\s*(?:\[([^]]*)]|([^,;\r\n]*))""", re.IGNORECASE
)
GROUPED_DIGITS_PATTERN = r"^[-+]?\d{1,3}(([,.']|\xc2\xa0|\xe2\x80\xaf)\d{3})+([.,]\d+)?$"
SENTENCE_PATTERN = re.compile(r"[a-z]{2} (in|of|the|and|by|with|on|for|from|are|is) (?!out\b)\w")


class TablePreamble(NamedTuple):
    """The cells of the lines above the samples, and the names and units that they give."""

    rows: list[list[str]]
    names: list[str]
    units: list[str]


def detect_layout(
    path: Path, compression: str | None, head: str
) -> tuple[TableLayout, TablePreamble]:
    """Analyse the start of a file. The layout's `signals` are all its numeric columns."""
    lines = io.StringIO(head.removeprefix(BYTE_ORDER_MARK), newline="").readlines()[:MAX_HEAD_LINES]
    # Titles and settings are at the top, so the lower half is representative of the samples.
    body = [line for line in lines if re.search(r"\d", line)]
    body = [line for line in body if not line.lstrip().startswith(COMMENT_PREFIXES)]
    body = body[len(body) // 2 :]
    excerpt = "".join(body[:: -(-len(body) // MAX_BODY_LINES) or 1])
    delimiter = max(DELIMITERS, key=lambda mark: _compute_number_fraction(Cells(excerpt, mark)))
    row_types = _find_typical_row(Cells(excerpt, delimiter))
    no_samples = InputError(
        f"{path} has no rows of plain numbers in its first {len(lines):,} lines; "
        "save them as in -1234.5, with no units or digit grouping"
    )
    if not (numeric := tuple(np.flatnonzero(np.equal(row_types, NUMBER)).tolist())):
        raise no_samples
    width, filled_width = len(row_types), len(row_types) - (row_types[-1] == EMPTY)
    layout = TableLayout(path, compression, delimiter, width, numeric, row_types[0] == MALFORMED)
    record_types = _find_other_record_types(Cells("".join(body), delimiter), row_types)
    batch = RowBatch("".join(lines), replace(layout, other_record_types=record_types))
    if not len(samples := _find_sample_rows(batch)):
        raise no_samples
    header_row, names = _find_header(batch, samples)
    samples = samples[samples > header_row]
    if not names and len(samples) > 1 and _is_numbered_header(batch, samples):
        header_row, names, samples = samples[0], batch.cells.get_row(samples[0]), samples[1:]
    start = next(row for row in samples if not _is_setting(batch, row, samples))
    rows = list(map(batch.cells.get_row, range(start)))
    text = "".join(batch.cells.records[:start])
    names = names or _find_listed_names(decode_text(text), filled_width, width)
    below_header = rows[header_row + 1 :]
    if any(re.match(r"[-+]?\d", cell) for row in below_header for cell in row[width:]):
        names = names[:filled_width]  # The others name settings, whose values are below them.
    while len(names) > width and not re.search(r"\w", names[-1]):
        names.pop()
    keys = {row[0] for row in rows[: max(header_row, 0)] if row} - {batch.cells.get_row(start)[0]}
    layout = replace(
        batch.layout,
        preamble=BYTE_ORDER_MARK * head.startswith(BYTE_ORDER_MARK) + text,
        column_count=max(width, len(names)),
        setting_keys=frozenset(keys),
        header=tuple(filter(None, rows[header_row])) if header_row >= 0 else (),
    )
    names = [name.encode(errors="surrogateescape").decode(errors="replace") for name in names]
    unit_rows = [
        row
        for row in below_header
        if any(UNIT_PATTERN.fullmatch(cell.strip("()[]")) for cell in row)
    ]
    unit_rows += [["", *row[1:]] for row in rows if row[:1] == ["Y_Unit_Label"]]  # LabVIEW
    units = [cell.strip("()[]-") for cell in unit_rows[0]] if unit_rows and header_row >= 0 else []
    return layout, TablePreamble(list(filter(any, rows)), names, units)


def _parse_types(cells: Cells) -> Array:
    return cells.parse_numbers(np.arange(cells.counts.sum()))[0]


def _compute_number_fraction(cells: Cells) -> float:
    """Return the fraction of cells that are numbers in lines that the delimiter splits."""
    # Count grouped digits, so that they raise an error later rather than pass for delimiters.
    types = np.where(
        match_texts(cells.texts, GROUPED_DIGITS_PATTERN)[:-1], NUMBER, _parse_types(cells)
    )
    types[np.repeat(cells.counts < 2, cells.counts)] = WORD
    return float(np.sum(types == NUMBER) / max(np.sum(types >= NUMBER), 1))


def _find_typical_row(cells: Cells) -> tuple[int, ...]:
    """Return the cell types of the form of line that holds most of the numbers."""
    counts = Counter(
        tuple(row.tolist()) for row in np.split(_parse_types(cells), cells.offsets[1:])
    )
    return max(counts, key=lambda types: counts[types] * types.count(NUMBER) ** 2)


def _find_other_record_types(
    cells: Cells, row_types: tuple[int, ...]
) -> tuple[int, frozenset[str]] | None:
    """Detect a word before the signals that determines a row's length, and so is not a label."""
    if WORD not in row_types[:2] or NUMBER not in row_types[(column := row_types.index(WORD)) :]:
        return None
    words = np.array(cells.get_texts(cells.get_indices([column])), object)
    (main_type, main_count), *other_counts = Counter(words).most_common()
    is_typical = cells.counts == len(row_types)
    others = set(words[~is_typical & (cells.counts > column + 1)]) - {*words[is_typical], main_type}
    # A label lasts for many rows, whereas other record types are scattered among the samples.
    max_distance = np.diff(np.flatnonzero(words == main_type), prepend=-1, append=len(words)).max()
    if not others or 2 * main_count <= len(words) or max_distance >= MAX_SETTING_ROWS:
        return None
    return column, frozenset(
        others | {word for word, count in other_counts if 20 * count > len(words)}
    )


def _find_sample_rows(batch: RowBatch) -> Array:
    """Return the indices of the records that could be the first sample."""
    cells, signals = batch.cells, batch.layout.signals
    is_sample = batch.is_sample
    # A first row of "NaN" is a sample, but a row of dashes stands for units.
    has_gap = (batch.types == MISSING).any(axis=1)
    has_gap[has_gap] = [
        bool(re.search(r"\w", cells.records[row])) for row in np.flatnonzero(has_gap)
    ]
    is_complete = (cells.counts > signals[-1]) & ((batch.number_counts > 0) | has_gap)
    forms = np.column_stack([cells.counts, batch.number_counts, is_sample, batch.is_labelled])
    runs = np.cumsum(np.diff(forms, axis=0, prepend=-1).any(axis=1))
    is_in_run = (np.bincount(runs)[runs] >= MIN_RUN_ROWS) & cells.is_filled[
        cells.get_indices([0])[:, 0]
    ]
    # A first sample with an invalid cell must raise an error later, rather than be skipped.
    is_invalid = batch.is_invalid & (2 * batch.number_counts > len(signals))
    return np.flatnonzero(
        (is_sample & is_complete) | ((is_sample & is_in_run | is_invalid) & ~batch.is_labelled)
    )


def _find_header(batch: RowBatch, samples: Array) -> tuple[int, list[str]]:
    """Return the index and cells of the line that best distinguishes the columns, or -1 and []."""
    cells, layout = batch.cells, batch.layout
    width, last_signal = layout.column_count, layout.signals[-1]
    stop = samples[min(MAX_SETTING_ROWS, (len(samples) - 1) // 2)]
    # Settings can look like samples, but they have a label or lack most of the numbers.
    is_plain = ~batch.is_labelled[samples] & (
        2 * batch.number_counts[samples] > len(layout.signals)
    )
    first_sample = samples[is_plain.argmax()]
    best_score, best_row, best_names = 0.0, -1, []
    for row in np.setdiff1d(
        np.flatnonzero(cells.counts[:stop] >= max(last_signal, 1)), samples
    ).tolist():
        names = cells.get_row(row)
        has_numbers = any(re.match(r"[-+]?[.,]?\d", name) for name in names[:width])
        is_comment = names[0].startswith(COMMENT_PREFIXES)
        if row > first_sample and (has_numbers or is_comment):
            continue
        if is_comment:
            names[0] = names[0].lstrip("#%/ ")
            names = names[1:] if not names[0] and len(names) > last_signal + 1 else names
            if not last_signal < len(names) <= width and layout.delimiter != " ":
                continue
        elif len(names) == last_signal and not has_numbers:
            names = ["", *names]  # R omits the name of its index column.
        if layout.delimiter == " ":
            names = _split_spaced_names(cells.records[row], names, width)
        weights = _weigh_names(names[:width])
        score = sum(dict(zip(names, weights, strict=False)).values())
        is_better = score > best_score or (score == best_score and row < first_sample)
        if is_better and len(names) > last_signal and 2 * sum(weights) >= len(layout.signals):
            best_score, best_row, best_names = score, row, names
    return best_row, best_names


def _weigh_names(cells: list[str]) -> list[float]:
    """Return how much each cell resembles a name. A single letter is as often a name as a unit."""
    key_counts = Counter(re.split("[:=]", cell)[0] for cell in cells)

    def weigh_name(cell: str) -> float:
        setting = SETTING_PATTERN.match(cell)
        if not re.search(r"\w", cell) or (setting and key_counts[setting[1]] == 1):
            return 0
        if UNIT_PATTERN.fullmatch(cell) or cell[0] in "([":
            return 0.8 if len(cell) == 1 else 0.4
        return 0.5 if re.match(r"[-+]?[.,]?\d", cell) else 1

    return list(map(weigh_name, cells))


def _split_spaced_names(line: str, words: list[str], width: int) -> list[str]:
    """Return the names in a line of a space-delimited table; none for a sentence."""
    text = decode_text(line).strip().strip("#%/| ")
    if SENTENCE_PATTERN.search(text) and "  " not in text:
        return []
    splits = (re.split(pattern, text) for pattern in (r"\s\s+|\t", r"\s+(?![\s(\[])"))
    return (
        words
        if len(words) <= width
        else next((names for names in splits if len(names) == width), [])
    )


def _find_listed_names(text: str, min_count: int, max_count: int) -> list[str]:
    for bracketed, bare in NAME_LIST_PATTERN.findall(text):
        names = [name.strip(" \"'") for name in bracketed.split(",")] if bracketed else bare.split()
        if min_count <= len(names) <= max_count and not SENTENCE_PATTERN.search(bare):
            return names
    return []


def _is_numbered_header(batch: RowBatch, samples: Array) -> bool:
    """Return True if the first row, such as "0,1,2" or ",1,2", numbers the columns."""
    cells = batch.cells.get_row(samples[0])
    numbers = [int(cell) for cell in cells if cell.isdecimal()]
    if len(numbers) < max(2, batch.number_counts[samples[0]]) or numbers[0] > 1:
        return False
    has_fractions = (batch.values[samples[1:]] % 1 > 0).any()
    return bool((np.diff(numbers) == 1).all() and (has_fractions or not cells[0].isdecimal()))


def _is_setting(batch: RowBatch, row: int, samples: Array) -> bool:
    """Return True if a row of numbers at the top differs in form from the rows that follow."""
    later_rows = samples[samples > row][MIN_RUN_ROWS : MIN_RUN_ROWS + MAX_BODY_LINES]
    if len(later_rows) < MIN_RUN_ROWS or not batch.number_counts[row]:
        return False
    values, later = batch.values[row], batch.values[later_rows]
    # One value for all channels is a rate or a range, except that recordings can start with zeros.
    numbers = values[np.isfinite(values)]
    if len(numbers) > 1 and numbers[0] and not np.ptp(numbers) and np.ptp(later, axis=1).all():
        return True
    # So are integers with no time, or in a column that always has a fixed number of decimals.
    if not numbers.any() or re.search(r"[.,]", " ".join(batch.cells.get_row(row))):
        return False
    if np.isnan(values[0]) and (np.diff(later[:, 0]) > 0).all():
        return bool((later[:, 1:] % 1).any())
    for column in np.array(batch.layout.signals)[np.isfinite(values)][:MIN_RUN_ROWS]:
        fractions = [re.search(r"[.,]\d+|$", text) for text in batch.get_texts(column, later_rows)]
        if len(lengths := {len(match[0]) for match in fractions if match}) == 1 and lengths != {0}:
            return True
    return False
