"""Background threads for reading and writing, so that I/O overlaps with separation."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context

from streambss.block import Block

# A block is about 0.5 MB, so this takes little memory, and it absorbs one slow write.
MAX_PENDING_TASKS = 4


def prefetch_blocks(blocks: Iterable[Block]) -> Iterator[Block]:
    """Yield `blocks`, read ahead on a thread. Not for pipes, where the thread could block."""
    remaining, context = iter(blocks), copy_context()
    executor, futures = ThreadPoolExecutor(1), deque[Future[Block | None]]()
    try:
        while True:
            while len(futures) < MAX_PENDING_TASKS:
                futures.append(executor.submit(context.run, lambda: next(remaining, None)))
            if (block := futures.popleft().result()) is None:
                return
            yield block
    finally:
        executor.shutdown(cancel_futures=True)


class SerialTaskQueue:
    """Runs tasks in order on one thread. After a failure, no later task runs."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._futures: deque[Future[None]] = deque()

    def submit_task[*Arguments](
        self, task: Callable[[*Arguments], None], *arguments: *Arguments
    ) -> None:
        """Queue ``task(*arguments)``, and block while the queue is full."""
        previous = self._futures[-1] if self._futures else None

        def run_task() -> None:
            if previous:
                previous.result()
            task(*arguments)

        self._futures.append(self._executor.submit(copy_context().run, run_task))
        self.wait_for_tasks(MAX_PENDING_TASKS)

    def wait_for_tasks(self, max_pending: int = 0) -> None:
        """Block until at most `max_pending` tasks remain, and raise the error of a failed one."""
        while len(self._futures) > max_pending:
            self._futures.popleft().result()

    def close(self) -> None:
        """Wait for the running task, and cancel the others."""
        self._executor.shutdown(cancel_futures=True)
