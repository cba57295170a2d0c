"""Validation of samples and of the settings that the stages share."""

from numbers import Integral
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from streambss._kernels.jit import jit_kernel
from streambss.block import Array, Gaps, as_samples, find_gaps
from streambss.errors import InputError

SourceCount = int | Literal["auto"] | None
# The squares of larger values could not be summed in float64.
MAX_AMPLITUDE = 1e140


def check_source_count(n_sources: object) -> None:
    is_count = (
        isinstance(n_sources, Integral) and not isinstance(n_sources, bool) and int(n_sources) >= 1
    )
    if not (n_sources is None or n_sources == "auto" or is_count):
        raise InputError(f'n_sources must be None, "auto" or at least 1, not {n_sources!r}')


def check_gaps(gaps: object) -> None:
    if gaps not in get_args(Gaps):
        raise InputError(f'gaps must be "raise", "keep" or "impute", not {gaps!r}')


def check_state_settings(requested: dict[str, object], stored: dict[str, object]) -> None:
    """Raise an `InputError` if a requested setting is no default, and differs from a state's."""
    for name, value in requested.items():
        if value not in (None, "auto", stored[name]):
            raise InputError(
                f"{name}={value!r} would be ignored, as the state that is used has "
                f"{name}={stored[name]!r}; leave one of them out"
            )


@jit_kernel
def _has_invalid_value(flat: Array) -> bool:
    """Return True if any value is NaN or has magnitude >= `MAX_AMPLITUDE`."""
    count = 0
    for k in range(len(flat)):
        count += not abs(flat[k]) < MAX_AMPLITUDE
    return count > 0


def validate_samples(
    samples: ArrayLike, channel_count: int | None, gaps: Gaps, start: int
) -> tuple[Array, Array | None]:
    """Return `samples` as by `as_samples`, and a mask of the rows with NaN or infinity, or None.

    `start` is the stream index of the first row, for error messages.
    """
    array = as_samples(samples, channel_count)
    if not _has_invalid_value(array.ravel()):
        return array, None
    is_gap = find_gaps(array, gaps, start)
    if (peak := float(np.abs(array[np.isfinite(array)]).max(initial=0))) >= MAX_AMPLITUDE:
        raise InputError(f"samples reach {peak:g}; the limit is {MAX_AMPLITUDE}")
    return array, is_gap
