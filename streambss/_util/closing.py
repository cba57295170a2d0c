"""Deterministic release of the files and threads behind a stream."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from typing import Self
from weakref import WeakSet

from streambss.block import Block


class Closeable(ABC):
    """A context manager that calls `close` on exit."""

    @abstractmethod
    def close(self) -> None:
        """Release the files, devices and threads. Closing again has no effect."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class ClosingIterator[Item](Closeable, Iterator[Item]):
    """The iterator that a public generator returns. Closing it also closes its `source`."""

    def __init__(self, items: Iterator[Item], source: object) -> None:
        self._items, self._source = items, source

    def __next__(self) -> Item:
        return next(self._items)

    def close(self) -> None:
        close_all(self._items, self._source)


def close_all(*objects: object) -> None:
    """Call `close` on each of `objects` that has it, in order, also if one raises."""
    with ExitStack() as stack:
        for item in reversed(objects):
            if hasattr(item, "close"):
                stack.callback(item.close)


class GeneratorSet:
    """The unfinished generators of an iterable, so that closing the iterable can close them."""

    def __init__(self) -> None:
        self._generators: WeakSet[Generator[Block]] = WeakSet()

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()  # A copy of the iterable starts with no generators.

    def track_generator(self, generator: Generator[Block]) -> Generator[Block]:
        self._generators.add(generator)
        return generator

    def close_generators(self) -> None:
        """Close those that are suspended. One that another thread is running ends by itself."""
        for generator in list(self._generators):
            if not getattr(generator, "gi_running", False):
                generator.close()
