"""A Dask scheduler and worker on loopback, in processes that a test can kill or slow down.

The worker preloads this module. While a file named after one of `DELAYED_METHODS` exists in the
cluster's directory, each call of that method is logged in that file and delayed.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import distributed

from streambss.io.ranges import RangeWriter
from streambss.io.writer import Writer
from streambss.jobs import runner
from streambss.pipeline.mixing_selection import MixingSelector

REPOSITORY_ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 60
DELAY_SECONDS = 0.5
DELAYED_METHODS = {"push_block": MixingSelector, "finalize": Writer, "write_blocks": RangeWriter}
LOOPBACK_FLAGS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster(NamedTuple):
    directory: Path
    address: str
    scheduler: subprocess.Popen
    worker: subprocess.Popen

    @contextmanager
    def delay_method(self, name):
        """Delay the method on the worker, and yield a function that returns its call count."""
        log_path = self.directory / name
        log_path.touch()
        try:
            yield lambda: log_path.stat().st_size
        finally:
            log_path.unlink()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def start_process(command, **options):
    """Yield a child process, and kill it on exit."""
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def start_cluster(directory):
    scheduler_path = directory / "scheduler.json"
    with ExitStack() as stack:

        def start_dask(role, *flags):
            command = [sys.executable, "-m", "dask", role, "--scheduler-file", scheduler_path]
            environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
            return stack.enter_context(
                start_process([*command, *LOOPBACK_FLAGS, *flags], cwd=directory, env=environment)
            )

        scheduler = start_dask("scheduler", "--port", 0)
        worker = start_dask("worker", "--no-nanny", "--nthreads", 1, "--preload", __name__)
        wait_until(lambda: scheduler_path.exists() and scheduler_path.stat().st_size)
        address = json.loads(scheduler_path.read_text())["address"]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(1, TIMEOUT_SECONDS)
        yield Cluster(directory, address, scheduler, worker)


def dask_setup(worker):
    """Install the delays. Dask calls this on a worker that preloads the module."""
    runner.CHECKPOINT_INTERVAL_SECONDS = 0
    for name, owner in DELAYED_METHODS.items():
        setattr(owner, name, _add_delay(getattr(owner, name), Path(name)))


def _add_delay(method, log_path):
    def call_after_delay(*arguments):
        with suppress(FileNotFoundError), log_path.open("r+") as log:
            log.seek(0, os.SEEK_END)
            log.write(".")
            log.flush()
            time.sleep(DELAY_SECONDS)
        return method(*arguments)

    return call_after_delay
