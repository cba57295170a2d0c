"""Dask tasks that can be cancelled while they run, and waits that end if the cluster is lost."""

import asyncio
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from streambss.jobs.cancellation import JobCancelled, cancellation_flag

if TYPE_CHECKING:
    from distributed import Client, Worker

# Between two requests for the state of the cluster. Results do not wait for it.
POLL_INTERVAL_SECONDS = 0.25
SCHEDULER_LOST_MESSAGE = "the connection to the scheduler is lost"


class ClusterError(Exception):
    """The scheduler or all the workers are gone."""


def submit_task[Result](client: Client, function: Callable[[], Result]) -> Future[Result]:
    """Run `function` on a worker. `raise_if_cancelled` stops it after `cancel_tasks`."""
    key = f"streambss-{uuid.uuid4().hex}-{client.id}"
    with _wrap_connection_errors():
        task = client.submit(_run_cancellable, function, key=key)

    async def fetch_result() -> Result:
        try:
            return await task
        except CancelledError as error:
            raise ClusterError(SCHEDULER_LOST_MESSAGE) from error

    # Dask's own future is done before its result is fetched, and the fetch has no timeout.
    loop = client.loop.asyncio_loop  # type: ignore[union-attr]
    return asyncio.run_coroutine_threadsafe(fetch_result(), loop)


def _run_cancellable[Result](function: Callable[[], Result]) -> Result:
    """Dask cannot stop a running task, but it does mark it as cancelled on the worker.

    It also does so when the client disconnects, so a command that is killed cancels its tasks too.
    """
    from distributed import Reschedule, Status, get_worker

    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    token = cancellation_flag.set(
        lambda: task.state == "cancelled" or worker.status in (Status.closing, Status.closed)
    )
    try:
        return function()
    except JobCancelled:
        raise Reschedule from None  # The scheduler runs it again only if a client still needs it.
    finally:
        cancellation_flag.reset(token)


def iter_completed[Result](
    client: Client, futures: Collection[Future[Result]]
) -> Iterator[Future[Result]]:
    """Yield `futures` as they complete. Raise a `ClusterError` if the cluster is lost."""
    completed = SimpleQueue[Future[Result]]()
    for future in futures:
        future.add_done_callback(completed.put)
    for _ in futures:
        yield _wait_for_item(client, completed)


def wait_for_result[Result](client: Client, future: Future[Result]) -> Result:
    return next(iter_completed(client, [future])).result()


def _wait_for_item[Item](client: Client, queue: SimpleQueue[Item]) -> Item:
    last_worker_time = time.monotonic()
    while True:
        with suppress(Empty):
            return queue.get(timeout=POLL_INTERVAL_SECONDS)
        if count_threads(client):
            last_worker_time = time.monotonic()
        elif time.monotonic() - last_worker_time > (timeout := _get_timeout_seconds()):
            raise ClusterError(f"it has had no workers for {timeout:g} s")


def count_threads(client: Client) -> int:
    """Return the number of threads of all the workers."""
    with _wrap_connection_errors():
        return sum(client.nthreads(callback_timeout=_get_timeout_seconds()).values())


def cancel_tasks(client: Client) -> None:
    """Cancel the client's tasks, and wait until none is running or the cluster is lost."""
    from distributed import Future as DaskFuture

    with suppress(ClusterError), _wrap_connection_errors():
        client.cancel([DaskFuture(key, client) for key in list(client.futures)])
        while any(
            client.run(
                _has_tasks, client.id, on_error="ignore", callback_timeout=_get_timeout_seconds()
            ).values()
        ):
            time.sleep(POLL_INTERVAL_SECONDS)


# Dask evaluates the annotations to find `dask_worker`, and `Worker` is not imported at run time.
def _has_tasks(client_id: str, dask_worker: "Worker") -> bool:  # noqa: UP037
    tasks = dask_worker.state.tasks.values()
    return any(str(task.key).endswith(client_id) and task.state != "released" for task in tasks)


def _get_timeout_seconds() -> float:
    """Return Dask's connection timeout, which its users can configure. The default is 30 s."""
    from dask import config, utils

    return float(utils.parse_timedelta(config.get("distributed.comm.timeouts.connect")))


@contextmanager
def _wrap_connection_errors() -> Iterator[None]:
    from distributed.client import ClosedClientError

    try:
        yield
    except (OSError, ClosedClientError) as error:
        raise ClusterError(SCHEDULER_LOST_MESSAGE) from error
