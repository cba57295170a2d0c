"""Long computations that run a step at a time, so that no call on a live stream stalls."""

from collections.abc import Generator

from streambss._util.state import Stateful

#: A computation that yields after each step of one or two milliseconds, and returns its result.
type Steps[Result] = Generator[None, None, Result]


def run_steps(steps: Steps[None]) -> int:
    """Run all the remaining steps, and return their count."""
    return 1 + sum(1 for _ in steps)


class StepScheduler(Stateful):
    """Runs one computation, which ends at a call of `run_step` that its step count determines.

    A suspended generator cannot be stored or copied, so `run_ahead` must precede either. That
    changes no result, provided that nothing reads what the computation writes before it has ended.
    """

    def __init__(self) -> None:
        self._steps: Steps[None] | None = None
        # The calls of `run_step` that are still due for steps that have run ahead.
        self._remaining_calls = 0

    @property
    def is_running(self) -> bool:
        return bool(self._steps or self._remaining_calls)

    def start_steps(self, steps: Steps[None]) -> None:
        """Schedule `steps`. No computation may be running."""
        self._steps = steps

    def run_step(self) -> None:
        """Run the next step of the running computation."""
        if self._steps is None:
            self._remaining_calls -= 1
        elif next(self._steps, StopIteration) is StopIteration:
            self._steps = None

    def run_ahead(self) -> None:
        """Do the remaining work now, without changing the call at which the computation ends."""
        if steps := self._steps:
            self._steps = None
            self._remaining_calls = run_steps(steps)

    def finish_steps(self) -> None:
        """Do the remaining work, and end the computation now."""
        self.run_ahead()
        self._remaining_calls = 0
