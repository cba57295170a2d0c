"""When to solve, on which samples, and whether a solution replaces the current outputs.

While the stream is young, its *history* is solved again each time that it has grown. Samples that
the outputs do not fit are collected, and solved on their own. These *recent* samples hold a new
source if one matrix separates both them and the history. Otherwise the mixing has been replaced.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from streambss.block import Array
from streambss.contrasts.estimate import GAUSSIAN_KIND
from streambss.contrasts.representations import MIN_TRANSFORM_SAMPLES
from streambss.stages.outputs import MIN_KNOWN_SAMPLES, Outputs
from streambss.stages.permutation import match_columns
from streambss.stages.reservoir import SegmentReservoir, get_capacity
from streambss.stages.solver import Solution, SolverJob, compute_start, find_failed_channels
from streambss.stages.whitener import Whitener
from streambss.stages.windows import Window

# The history is solved again when the stream has grown by the first factor, or by the second if all
# outputs are settled and have no temporal structure.
UNSETTLED_GROWTH, SETTLED_GROWTH = 1.4, 3.0
# That continues until the stream is this many times as long as the history.
YOUNG_CAPACITIES = 3
# A mismatch that ends within this many samples is a transient, such as a knock on the sensors.
MIN_VERIFY_SAMPLES = 4096
# A change to a minority of the sources must last this long, since a pause in noise can imitate one.
MIN_PARTIAL_CHANGE_SAMPLES = 16384
# An output that is faint for this long may hold a source that noise had covered.
MAX_FAINT_SAMPLES = 16384


class Target(IntEnum):
    """The samples that a job solves. REPLACEMENT is the recent ones, once that is decided."""

    HISTORY, RECENT, JOINT, REPLACEMENT = range(4)


class Decision(NamedTuple):
    """A solution to continue from, and whether it lacks known sources, as a new mixing does."""

    solution: Solution
    is_change: bool = False


class SolveScheduler:
    """Keeps the samples to solve on, and runs one `SolverJob` at a time.

    Attributes
    ----------
    history, recent : SegmentReservoir
    job : SolverJob or None
    target : Target
    recent_sources : ndarray of shape (channels, sources)
        The columns that the recent samples have shown, while the joint samples are solved.
    age, next_solve_age : int and float
        The samples since the history began, and the age at which a solve is next considered.
    verify_start, verify_length : int
        The age at which the recent samples begin, or -1, and how many of them are needed.
    is_routine : bool
        The recent samples are solved even if they fit.
    mismatch_count, faint_count : int
        The latest samples that have not fitted, and those in which some output was faint.
    """

    def __init__(self, contrast: str, whitener: Whitener, is_whitened: bool) -> None:
        self._contrast, self._whitener, self._is_whitened = contrast, whitener, is_whitened
        self.job: SolverJob | None = None
        self.target, self.verify_start, self.is_routine = Target.HISTORY, -1, False
        self.restart_history()

    @property
    def capacity(self) -> int:
        """The size of the history. With a short half-life, older samples would be misleading."""
        capacity = get_capacity(len(self._whitener.basis), self._whitener.channel_count)
        half_life = self._whitener.covariance.half_life_samples
        return int(min(capacity, max(4 * half_life, MIN_TRANSFORM_SAMPLES)))

    def restart_history(self, samples: Array | None = None) -> None:
        """Continue as if (channels, samples) `samples` were the whole stream so far."""
        self._end_verification()
        self.history, self.job, self.next_solve_age = SegmentReservoir(), None, 0.0
        self.age = self.verify_length = self.mismatch_count = self.faint_count = 0
        if samples is not None:
            self.history.add_window(Window(samples), 0, self.capacity)
            self.age, self.next_solve_age = samples.shape[1], UNSETTLED_GROWTH * samples.shape[1]

    def _end_verification(self) -> None:
        if self.target != Target.HISTORY:
            self.job, self.target = None, Target.HISTORY
        self.recent, self.verify_start, self.is_routine = SegmentReservoir(), -1, False
        self.recent_sources = np.zeros((self._whitener.channel_count, 0))

    def count_mismatch(self, length: int, has_new_rank: bool) -> None:
        """Record that the next window does not fit, or has signal in a new direction."""
        if self.mismatch_count:
            self.mismatch_count += length
            return
        # The first window may straddle the change, so verification starts anew after it.
        is_routine = self.is_routine or has_new_rank
        self._end_verification()
        self.mismatch_count, self.verify_length, self.is_routine = 1, 0, is_routine
        if has_new_rank and self.history.is_complete:
            self.next_solve_age = 0.0

    def add_window(self, window: Window, priority: float, is_faint: bool) -> None:
        self.faint_count = (self.faint_count + window.length) * is_faint
        self.history.add_window(window, self.age, capacity := self.capacity, priority)
        if self.verify_start >= 0:
            self.recent.add_window(window, self.age, capacity)
        self.age += window.length

    def schedule_job(self, outputs: Outputs, is_constant: bool) -> None:
        """Start or end a verification or a job. `is_constant` is False if the mixing drifts."""
        is_due = self.age >= self.next_solve_age
        is_young = self.history.is_complete or (
            is_due and is_constant and self.age < YOUNG_CAPACITIES * self.capacity
        )
        if self.verify_start < 0:
            if self.mismatch_count or (is_due and not is_young and self._needs_check(outputs)):
                self.verify_start, self.is_routine = (
                    self.age,
                    self.is_routine or not self.mismatch_count,
                )
        elif not (self.mismatch_count or self.is_routine):
            self._end_verification()
        elif self.target == Target.HISTORY:
            count = self.age - self.verify_start
            if min(
                count, count if self.is_routine else self.mismatch_count
            ) >= self._get_verify_length(outputs):
                self._start_job(Target.RECENT, outputs)
        if is_due and is_young and not self.job:
            self._start_job(Target.HISTORY, outputs)

    def schedule_last_job(self, outputs: Outputs) -> None:
        """Start the solve that the end of the stream calls for, if any."""
        if self.mismatch_count and self.recent.sample_count >= MIN_TRANSFORM_SAMPLES:
            self._start_job(Target.RECENT, outputs)
        elif self.history.is_complete and self.history.segments:
            self._start_job(Target.HISTORY, outputs)

    def _needs_check(self, outputs: Outputs) -> bool:
        if self.faint_count > MAX_FAINT_SAMPLES or not outputs.estimate.find_identified().all():
            return True
        self.next_solve_age = self.age + MAX_FAINT_SAMPLES
        return False

    def _get_verify_length(self, outputs: Outputs) -> int:
        return min(
            max(self.verify_length, MIN_VERIFY_SAMPLES, len(outputs.indices) ** 2), self.capacity
        )

    def _get_samples(self, target: Target) -> Array:
        if target == Target.HISTORY:
            return self.history.concatenate_samples()
        earlier = self.history.concatenate_samples(
            stop=self.verify_start * (target == Target.JOINT)
        )
        return np.hstack(
            [earlier.reshape(self._whitener.channel_count, -1), self.recent.concatenate_samples()]
        )

    def _start_job(self, target: Target, outputs: Outputs) -> None:
        whitener, estimate, samples = self._whitener, outputs.estimate, self._get_samples(target)
        start = np.eye(whitener.channel_count)
        if self._is_whitened:
            whitener.estimate_noise((window := Window(samples.copy())).samples)
            # A matrix that has identified few pairs fits only chance, and would trap the solver.
            previous = (
                estimate.unmixing if 2 * estimate.variance.sum() < estimate.variance.size else None
            )
            start = compute_start(
                whitener, window, window.covariance, find_failed_channels(window), previous
            )
        self.job, self.target = SolverJob(samples, start, whitener.collector.sample_count), target

    def run_step(self, outputs: Outputs) -> Decision | None:
        """Run one step of the job. After its last, return the solution if it is to be used."""
        if not (self.job and (solution := self.job.run_step(self._contrast))):
            return None
        self.job, lost_count = None, outputs.count_lost_sources(solution, self._whitener.basis)
        match self.target:
            case Target.HISTORY:
                return self._conclude_history(solution, outputs, lost_count)
            case Target.RECENT:
                return self._conclude_recent(solution, outputs, lost_count)
            case Target.JOINT:
                return self._conclude_joint(solution, outputs, lost_count)
        return self._restart_from(solution, lost_count)

    def _conclude_history(
        self, solution: Solution, outputs: Outputs, lost_count: int
    ) -> Decision | None:
        old, new, is_known = outputs.estimate, solution.estimate, outputs.find_known()
        is_improvement, is_identified = outputs.is_improved_by(solution), new.find_identified()
        keeps_most, identifies_as_many = (
            2 * lost_count <= is_known.sum(),
            is_identified.sum() >= is_known.sum(),
        )
        if not is_known.any() or (
            self.history.is_complete and 2 * new.sample_count > old.sample_count
        ):
            # It rests on the same samples, but a burst or a change among them makes it worse.
            is_better = keeps_most or identifies_as_many
        else:
            is_unsettled = (~is_known & (old.kinds != GAUSSIAN_KIND)).any()
            is_better = keeps_most and identifies_as_many and is_unsettled
            is_better |= is_improvement and (keeps_most if is_unsettled else not lost_count)
        if is_improvement and not is_better and self.verify_start < 0:
            self.verify_start, self.is_routine = self.age, True
        is_easy = self.age >= MIN_KNOWN_SAMPLES and is_identified.all() and not new.uses_bins
        solved_age = new.sample_count if self.history.is_complete else self.age
        self.next_solve_age = solved_age * (SETTLED_GROWTH if is_easy else UNSETTLED_GROWTH)
        return Decision(solution) if is_better else None

    def _conclude_recent(
        self, solution: Solution, outputs: Outputs, lost_count: int
    ) -> Decision | None:
        is_identified, known_count = solution.estimate.find_identified(), outputs.find_known().sum()
        is_improvement = outputs.is_improved_by(solution)
        is_full = is_identified.sum() == len(self._whitener.is_live)
        # An output that stays faint although every source is there has lost its own.
        is_certain = 2 * lost_count > known_count or (
            is_full and self.faint_count > MAX_FAINT_SAMPLES
        )
        is_change = is_improvement and (
            is_certain or solution.window.length >= MIN_PARTIAL_CHANGE_SAMPLES
        )
        # If no source is silent in the recent samples, they need no help from the history.
        is_whole = is_full or is_identified.sum() >= known_count > 1
        is_first_onset = is_improvement and not (known_count or self.is_routine)
        if (is_change and is_whole) or is_first_onset or self.mismatch_count > self.capacity:
            return self._restart_from(solution, lost_count)
        self.recent_sources = solution.mixing[:, is_identified & is_change]
        self._start_job(Target.JOINT, outputs)
        return None

    def _conclude_joint(
        self, solution: Solution, outputs: Outputs, lost_count: int
    ) -> Decision | None:
        matching = match_columns(solution.mixing, self.recent_sources, self._whitener.basis)
        separates_both = not lost_count and matching.is_same_source.all()
        if separates_both and outputs.is_improved_by(solution):
            self.restart_history(self._get_samples(Target.JOINT))
            return Decision(solution)
        if self.recent_sources.size and not separates_both:
            self._start_job(Target.REPLACEMENT, outputs)
        else:  # Nothing is new. A longer verification may yet show more.
            self.verify_length = 2 * self._get_verify_length(outputs)
            self.next_solve_age = UNSETTLED_GROWTH * self.age
            self._end_verification()
        return None

    def _restart_from(self, solution: Solution, lost_count: int) -> Decision:
        self.restart_history(self._get_samples(Target.RECENT))
        return Decision(solution, lost_count > 0)
