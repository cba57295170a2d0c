"""A separation as an asynchronous iterator, with all blocking work on one thread."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from contextvars import copy_context
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from streambss._util.closing import close_all
from streambss.block import Block
from streambss.pipeline.driver import SeparationDriver


class AsyncClosingIterator(AsyncIterator[Block]):
    """The iterator that `separate_async` returns. It is also an asynchronous context manager."""

    def __init__(
        self, source: AsyncIterable[ArrayLike] | Iterable[ArrayLike], driver: SeparationDriver
    ) -> None:
        self._source = source
        self._blocks = _generate_blocks(source, driver)

    async def __anext__(self) -> Block:
        return await anext(self._blocks)

    async def aclose(self) -> None:
        """End the thread, and close the source."""
        await self._blocks.aclose()
        await _close_source(self._source)  # A generator that has not started runs no cleanup.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class _WorkerThread:
    """Runs calls in order on one thread, which ends on exit after the call in progress."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "streambss")

    async def run_call[*Arguments, Result](
        self, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        future = self._executor.submit(partial(copy_context().run, lambda: function(*arguments)))
        return await asyncio.wrap_future(future)

    async def join_thread(self) -> None:
        await self.run_call(lambda: None)  # Afterwards, shutdown has nothing to wait for.
        self._executor.shutdown()


async def _close_source(source: object) -> None:
    if hasattr(source, "aclose"):
        await source.aclose()
    elif not isinstance(source, AsyncIterable):
        close_all(source)


async def _iterate_on_thread(
    source: Iterable[ArrayLike], worker: _WorkerThread
) -> AsyncGenerator[ArrayLike]:
    items, end = iter(source), Block(np.empty((0, 0)))
    while (item := await worker.run_call(lambda: next(items, end))) is not end:
        yield item


async def _generate_blocks(
    source: AsyncIterable[ArrayLike] | Iterable[ArrayLike], driver: SeparationDriver
) -> AsyncGenerator[Block]:
    worker = _WorkerThread()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(_close_source, source)
        stack.push_async_callback(worker.join_thread)
        if isinstance(source, AsyncIterable):
            items = source
        else:
            if hasattr(source, "stop") and callable(source.stop):
                stack.callback(source.stop)  # This ends a device's wait for samples.
            await worker.run_call(driver.prepare_device, source)
            await worker.run_call(driver.analyze_source, source, None)
            items = _iterate_on_thread(source, worker)
            stack.push_async_callback(items.aclose)
        async for item in items:
            for block in await worker.run_call(driver.push_block, driver.wrap_item(item)):
                yield block
        for block in await worker.run_call(driver.flush_blocks):
            yield block
        await worker.run_call(driver.warn_problems)
