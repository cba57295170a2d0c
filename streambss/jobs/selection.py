"""The sources and artefacts that a user has selected for removal."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass

from streambss.artifacts.names import ARTIFACT_NAMES, check_name
from streambss.errors import InputError

#: Source indices and artefact names.
SelectionItems = Iterable[int | str]


@dataclass(frozen=True)
class SourceSelection:
    """Sources by index and artefacts by name. They are removed or, with `keep`, all others are."""

    indices: tuple[int, ...] = ()
    names: tuple[str, ...] = ()
    keep: bool = False

    @classmethod
    def from_arguments(
        cls, drop: SelectionItems | int | None, keep: SelectionItems | int | None
    ) -> SourceSelection:
        value = drop if keep is None else keep
        if value is None or (drop is not None and keep is not None):
            raise InputError(
                "give either --drop or --keep, with source numbers or with "
                f"{', '.join(ARTIFACT_NAMES)} or like:CHANNEL"
            )
        is_sequence = isinstance(value, Iterable) and not isinstance(value, str)
        items = list(value) if is_sequence else [value]  # type: ignore[arg-type]
        indices = {operator.index(item) for item in items if not isinstance(item, str)}  # type: ignore[arg-type]
        names = dict.fromkeys(check_name(item) for item in items if isinstance(item, str))
        return cls(tuple(sorted(indices)), tuple(names), keep is not None)

    @property
    def has_only_names(self) -> bool:
        """Whether only artefacts are removed, which are corrected without a separator."""
        return bool(self.names) and not (self.indices or self.keep)

    def get_dropped_indices(
        self, source_count: int, named_indices: Iterable[int] = ()
    ) -> list[int]:
        """Return the sources to remove. `named_indices` count as selected, like `indices`."""
        for index in self.indices:
            if not 0 <= index < source_count:
                raise InputError(
                    f"there is no source {index + 1} (index {index}); "
                    f"expected a number from 1 to {source_count}"
                )
        selected = {*self.indices, *named_indices}
        return [index for index in range(source_count) if (index in selected) != self.keep]
