"""The state of an object as named arrays, for checkpoints.

A `Stateful` object keeps everything that it has learned in attributes that are arrays, numbers or
other `Stateful` objects, and every shape follows from its settings and channel count. A stored
state is therefore validated against a newly constructed one, and never selects code to run.
The keys are attribute names, so a state is valid only for the version that wrote it.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from streambss.block import Array
from streambss.errors import InputError


class Stateful:
    """Base class of the objects that `get_state` traverses."""

    #: Settings and scratch buffers, which are not stored.
    transient_attributes: tuple[str, ...] = ()
    #: Arrays of variable length, of which only the dtype and dimension count are validated.
    resizable_attributes: tuple[str, ...] = ()


def _iter_fields(owner: Stateful, prefix: str = "") -> Iterator[tuple[str, Stateful, str]]:
    """Yield (dotted key, owning object, attribute name) for each stored attribute."""
    for name, value in vars(owner).items():
        if name in owner.transient_attributes:
            continue
        if isinstance(value, Stateful):
            yield from _iter_fields(value, f"{prefix}{name}.")
        elif isinstance(value, np.ndarray | np.number | np.bool_ | int | float):
            yield prefix + name, owner, name


def get_state(root: Stateful) -> dict[str, Array]:
    """Return a copy of every array and number in `root`, by dotted attribute name."""
    return {key: np.array(getattr(owner, name)) for key, owner, name in _iter_fields(root)}


def set_state(root: Stateful, state: Mapping[str, Array]) -> None:
    """Load the result of `get_state` into an object with the same settings and channel count."""
    fields = list(_iter_fields(root))
    for key, owner, name in fields:
        if key not in state:
            raise InputError(f"the stored state has no array {key!r}")
        stored, expected = state[key], np.asarray(getattr(owner, name))
        if name in owner.resizable_attributes:
            has_shape = stored.ndim == expected.ndim
        else:
            has_shape = stored.shape == expected.shape
        has_dtype = stored.dtype == expected.dtype if expected.ndim else stored.dtype.kind in "bif"
        if not (has_shape and has_dtype):
            raise InputError(
                f"the stored array {key!r} has shape {stored.shape} and dtype {stored.dtype}; "
                f"expected {expected.shape} and {expected.dtype}"
            )
    for key, owner, name in fields:
        value = state[key]
        setattr(owner, name, np.array(value, order="C") if value.ndim else value.item())
