"""Dask workers: started on this machine, or reached through a scheduler's address."""

import logging
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING

from streambss.errors import FileError, import_optional
from streambss.jobs.cancellation import raise_if_cancelled
from streambss.jobs.checkpoint import RESUME_ADVICE
from streambss.jobs.remote_tasks import (
    ClusterError,
    cancel_tasks,
    count_threads,
    submit_task,
    wait_for_result,
)

if TYPE_CHECKING:
    from distributed import Client, LocalCluster

# Enough to hide the round trip to the scheduler, and a bound on the results held in memory.
MAX_PENDING_TASKS_PER_THREAD = 4
# A partition takes a few milliseconds, and Dask's overhead is about 1 ms for each task.
MAX_PARTITIONS_PER_TASK = 32
# Worker processes that no other machine can reach. Even with no dashboard, a scheduler serves HTTP,
# and would warn if its usual port were in use.
LOOPBACK_OPTIONS = {
    "host": "127.0.0.1",
    "threads_per_worker": 1,
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    "silence_logs": logging.CRITICAL,
}
# By default Dask makes glibc return all freed memory at once, so every array is mapped anew. That
# slows a worker by about a third.
MALLOC_CONFIG = {"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}
# The time for the first worker to join a cluster that has only just started.
WORKER_TIMEOUT_SECONDS = 10.0


@contextmanager
def start_local_cluster(worker_count: int | None) -> Iterator[LocalCluster]:
    dask, distributed = import_optional("dask", "dask"), import_optional("distributed", "dask")
    with dask.config.set(MALLOC_CONFIG), ExitStack() as stack:
        with _block_sigint():
            cluster = distributed.LocalCluster(n_workers=worker_count, **LOOPBACK_OPTIONS)
            stack.enter_context(cluster)
        yield cluster


@contextmanager
def _block_sigint() -> Iterator[None]:
    """Defer SIGINT in this thread. Threads and processes that start meanwhile never receive it.

    A terminal sends SIGINT to the workers too, and each would die with a traceback.
    """
    if sys.platform == "win32":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextmanager
def connect_client(worker_count: int | None, scheduler: str | None) -> Iterator[Client | None]:
    """Yield a client of `scheduler`, or of new workers on loopback; None for a single worker.

    After an exception or Ctrl-C, the context exits only when the workers have stopped its tasks.
    """
    if scheduler is None and (worker_count or 1) == 1:
        yield None
        return
    distributed = import_optional("distributed", "dask")
    with ExitStack() as stack:
        # The client logs a traceback for each failure that it also raises.
        stack.enter_context(distributed.utils.silence_logging_cmgr(logging.CRITICAL))
        address = scheduler or stack.enter_context(start_local_cluster(worker_count))
        try:
            client = distributed.Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise FileError(f"cannot reach a Dask scheduler at {address}: {error}") from error
        stack.enter_context(client)
        scheduler_address = client.scheduler.address
        if scheduler:
            _check_workers(client, scheduler)
        try:
            yield client
        except (ClusterError, distributed.KilledWorker) as error:
            raise FileError(
                f"the Dask cluster at {scheduler_address} failed: {error}; {RESUME_ADVICE}"
            ) from error
        except BaseException:
            cancel_tasks(client)
            raise


def _check_workers(client: Client, scheduler: str) -> None:
    try:
        client.wait_for_workers(1, WORKER_TIMEOUT_SECONDS)
    except TimeoutError:
        raise FileError(
            f"the Dask cluster at {scheduler} has no workers; "
            f"start some with: dask worker {scheduler}"
        ) from None
    # The function is the standard library's, so a worker without streambss can run it too.
    expected = version("streambss")
    for worker, actual in client.run(version, "streambss", on_error="return").items():
        if actual != expected:
            installed = "no streambss" if isinstance(actual, Exception) else f"streambss {actual}"
            raise FileError(
                f"the worker {worker} has {installed}; install version {expected} on every worker"
            )


def map_ordered[Result](
    client: Client, function: Callable[[int], Result], indices: range
) -> Iterator[Result]:
    """Like `map`, on the client's workers, with a bounded number of pending tasks."""
    max_pending = MAX_PENDING_TASKS_PER_THREAD * max(1, count_threads(client))
    task_size = max(1, min(MAX_PARTITIONS_PER_TASK, len(indices) // max_pending))
    pending = deque[Future[list[Result]]]()
    for start in range(0, len(indices), task_size):
        task_indices = indices[start : start + task_size]
        pending.append(submit_task(client, partial(_map_indices, function, task_indices)))
        if len(pending) > max_pending:
            yield from wait_for_result(client, pending.popleft())
    while pending:
        yield from wait_for_result(client, pending.popleft())


def _map_indices[Result](function: Callable[[int], Result], indices: range) -> list[Result]:
    results = []
    for index in indices:
        raise_if_cancelled()
        results.append(function(index))
    return results
