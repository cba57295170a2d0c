"""Stage 3: from uncorrelated outputs to the sources.

Each window updates the previous window's matrix by one *tracking step* of the contrast: a Newton
step or Givens rotations, with running trackers of each bounded output's extremes. That only refines
a matrix. The sources are found by solving on a batch of samples, as `scheduler` decides.
"""

import math

import numpy as np

from streambss._util.linalg import compute_mixing
from streambss.block import Array
from streambss.contrasts.choices import CONTRASTS, ContrastName
from streambss.contrasts.estimate import (
    FAINT_ACTIVITY,
    GAUSSIAN_KIND,
    ONSET_ACTIVITY,
    SILENT_ACTIVITY,
    Estimate,
)
from streambss.contrasts.representations import MIN_TRANSFORM_SAMPLES
from streambss.contrasts.scores import MIN_FIT_SAMPLES
from streambss.contrasts.tracking import limit_influence, measure_window
from streambss.diagnostics import SeparationDiagnostics
from streambss.errors import InputError
from streambss.stages.change import ChangeDetector
from streambss.stages.covariance import Covariance
from streambss.stages.limiter import Limiter
from streambss.stages.outputs import MIN_KNOWN_SAMPLES, Outputs
from streambss.stages.permutation import assign_indices, match_columns, rank_outputs
from streambss.stages.reservoir import MIN_CAPACITY_SAMPLES
from streambss.stages.scheduler import Decision, SolveScheduler
from streambss.stages.stage import Stage
from streambss.stages.transform import LinearTransform
from streambss.stages.whitener import Whitener
from streambss.stages.windows import MAX_WINDOW_SAMPLES, Window

# A window is at most this fraction of the samples behind the estimate.
WINDOW_FRACTION = 1 / 4
# After this many samples, and below this error (-50 dB), learning gains little. Each window is then
# followed by this many of which only the end is probed for a change.
MIN_STEADY_SAMPLES, MAX_STEADY_ERROR, PROBES_PER_WINDOW = 1 << 18, 1e-5, 15


class Refiner(Stage):
    """Separates the outputs of the stage before it.

    Parameters
    ----------
    contrast : {"auto", "linf", "infomax"}
    before : Whitener or Covariance, optional
        The stage before. After a `Covariance`, "linf" rotates the input without whitening it.

    Attributes
    ----------
    probe_count : int
        The probes that remain before the next whole window.
    fitted_index : int
        The sample count up to which the matrix has been found to fit.
    change_count : int
        How often the mixing has been replaced.
    reference : ndarray of shape (2, sources, channels)
        An unmixing matrix and its transposed mixing matrix, whose order the outputs take.
    stored_diagnostics : SeparationDiagnostics or None
        Those of a loaded model, until it learns again.
    """

    def __init__(
        self, contrast: ContrastName = "auto", before: Whitener | Covariance | None = None
    ) -> None:
        if contrast not in CONTRASTS:
            raise InputError(f"contrast must be one of {', '.join(CONTRASTS)}, not {contrast!r}")
        self.contrast, self.whitener, self.change_count = contrast, Whitener(), 0
        self.stored_diagnostics: SeparationDiagnostics | None = None
        self.attach_to(before or Covariance())

    def attach_to(self, earlier: Stage) -> bool:
        if not isinstance(earlier, Whitener | Covariance):
            return False
        if not self.channel_count:
            self.is_whitened = (
                isinstance(earlier, Whitener) or not CONTRASTS[self.contrast].is_orthogonal
            )
        whitener = earlier if isinstance(earlier, Whitener) else Whitener(None, earlier)
        self.whitener = self._select_earlier(self.whitener, whitener)
        return True

    def get_settings(self) -> dict[str, object]:
        return {"contrast": self.contrast, **self.whitener.get_settings()}

    def allocate_state(self, channel_count: int, width: int | None = None) -> None:
        if width or not self.whitener.channel_count:
            self.whitener.allocate_state(channel_count, width)
        self.channel_count, self.collector = channel_count, self.whitener.collector
        self.scheduler = SolveScheduler(self.contrast, self.whitener, self.is_whitened)
        self.limiter, self.reference = (
            Limiter(len(self.whitener.is_live)),
            np.zeros((2, 0, channel_count)),
        )
        self.fitted_index, no_rows = self.collector.sample_count, self.reference[0]
        self._set_outputs(
            Outputs.create_unit(Estimate.create_unknown(no_rows), no_rows.T, np.arange(0))
        )

    @property
    def covariance(self) -> Covariance:
        return self.whitener.covariance

    @property
    def is_constant(self) -> bool:
        """Whether the whole history describes the mixing as it is now."""
        return (
            self.scheduler.age < self.covariance.half_life_samples and not self.detector.is_drifting
        )

    def _set_outputs(self, outputs: Outputs) -> None:
        self.outputs, self.detector, self.probe_count = outputs, ChangeDetector(outputs.estimate), 0
        self._publish_transform()

    def _publish_transform(self) -> None:
        outputs = self.outputs
        if not self.is_whitened:  # A rotation keeps the scale of its input.
            outputs.gains = np.copysign(
                1 / np.linalg.norm(outputs.estimate.unmixing, axis=1), outputs.gains
            )
        self.transform = LinearTransform(
            outputs.compute_matrix(len(self.whitener.is_live)), self.covariance.mean
        )

    def limit_outputs(self, outputs: Array, peak: float) -> None:
        if self.is_whitened:
            self.limiter.limit_outputs(outputs, peak)

    def plan_window(self) -> tuple[float, int]:
        sample_count = self.outputs.estimate.sample_count
        if self.probe_count:
            return MIN_TRANSFORM_SAMPLES, MAX_WINDOW_SAMPLES - MIN_TRANSFORM_SAMPLES
        if (
            self.scheduler.mismatch_count
            or max(self.scheduler.age, sample_count) < MIN_KNOWN_SAMPLES
        ):
            return min(WINDOW_FRACTION * self.collector.sample_count, MIN_TRANSFORM_SAMPLES), 0
        length = max(WINDOW_FRACTION * sample_count, MIN_TRANSFORM_SAMPLES)
        return min(length, max(self.covariance.half_life_samples / 2, MIN_FIT_SAMPLES)), 0

    def learn_window(self, window: Window) -> None:
        scheduler, self.stored_diagnostics = self.scheduler, None
        if self.probe_count:
            self.probe_count -= 1
            scheduler.age += MAX_WINDOW_SAMPLES - window.length
            if self.detector.is_stationary(
                self.outputs.estimate.unmixing.dot(window.samples), self.outputs.variances
            ):
                scheduler.age, self.fitted_index = (
                    scheduler.age + window.length,
                    self.collector.sample_count,
                )
                return
        if self.outputs.has_lost_channel(window):
            return
        rank, centre = len(self.whitener.basis), self.covariance.centre
        # At full rank the whitener only serves to compare columns, so it may lag.
        self.whitener.learn_window(window, MIN_CAPACITY_SAMPLES * (rank == self.channel_count))
        if self.covariance.weight == window.length:  # All earlier samples were a startup transient.
            scheduler.restart_history()
        fits, activities = self._track_window(window, centre)
        peak, has_new_rank = max(activities, default=1), len(self.whitener.basis) > rank
        if has_new_rank or not fits:
            scheduler.count_mismatch(window.length, has_new_rank)
        elif peak > FAINT_ACTIVITY or not scheduler.mismatch_count:
            scheduler.mismatch_count = 0
            self.fitted_index = (
                self.fitted_index if scheduler.is_routine else self.collector.sample_count
            )
        scheduler.add_window(
            window, max(peak, SILENT_ACTIVITY), min(activities, default=1) < FAINT_ACTIVITY
        )
        scheduler.schedule_job(self.outputs, self.is_constant)
        is_whole = window.length > MIN_TRANSFORM_SAMPLES
        self.probe_count = (self.probe_count or PROBES_PER_WINDOW * is_whole) * self._is_steady()
        self._publish_transform()
        if self.limiter.has_peaks:
            self._learn_peaks(window)

    def _track_window(self, window: Window, centre: Array) -> tuple[bool, list[float]]:
        """Take the tracking step if `window` fits. Return whether it does, and the activities."""
        estimate, contrast, covariance = (
            self.outputs.estimate,
            CONTRASTS[self.contrast],
            self.covariance,
        )
        powers, activities = self.outputs.measure_activities(window, centre)
        if (peak := max(activities.tolist(), default=0)) > ONSET_ACTIVITY:
            return False, activities.tolist()
        is_usable = len(powers) > 1 and window.length >= MIN_FIT_SAMPLES and not window.is_clipped
        if is_usable and peak > SILENT_ACTIVITY:
            is_active = activities > SILENT_ACTIVITY
            measurement = measure_window(
                estimate, window.samples, window.mean, centre, is_active, contrast.fit_scores
            )
            is_tested = (
                max(self.scheduler.age, estimate.sample_count) >= MIN_KNOWN_SAMPLES
                and covariance.half_life != math.inf
            )
            if is_tested and self.detector.detect_mismatch(estimate, measurement, powers):
                return False, activities.tolist()
            limit_influence(measurement)
            factor = 0.5 ** (window.length / covariance.half_life_samples)
            # Where levels vary, so does the bias from noise, which would pass for a drift.
            is_varying = estimate.uses_bins and activities.min() < FAINT_ACTIVITY
            if is_tested and covariance.half_life == "auto" and not is_varying:
                factor = self.detector.compute_forgetting_factor(estimate, measurement)
            if factor < 1:
                estimate.discount(factor)
            metric = covariance.matrix if self.is_whitened else np.eye(self.channel_count)
            contrast.update(estimate, measurement, covariance.centre, metric)
            if len(powers) == len(self.whitener.basis) < self.channel_count:
                self._follow_subspace(factor)
        self.outputs.update_levels(activities, window.length)
        return True, activities.tolist()

    def _follow_subspace(self, factor: float) -> None:
        """Project the rows on the directions that the whitener keeps, which a step cannot leave."""
        if not self.whitener.pending_count:
            estimate, basis = self.outputs.estimate, self.whitener.basis
            estimate.unmixing = estimate.unmixing @ self.covariance.matrix @ basis.T @ basis
        if self.covariance.half_life == "auto":
            self.covariance.discount(factor)

    def _is_steady(self) -> bool:
        estimate, is_verifying = self.outputs.estimate, self.scheduler.verify_start >= 0
        # A high-pass filter needs every sample.
        if estimate.sample_count < MIN_STEADY_SAMPLES or is_verifying or self.covariance.highpass:
            return False
        errors = estimate.variance.sum(axis=1)[estimate.kinds != GAUSSIAN_KIND]
        return bool(len(errors) and errors.max() < MAX_STEADY_ERROR)

    def _learn_peaks(self, window: Window) -> None:
        offsets = self.unmixing @ (window.mean - self.covariance.centre)
        self.limiter.learn_peaks(self.unmixing @ window.samples + offsets[:, None])

    @property
    def samples_until_update(self) -> int:
        remaining, job = self.collector.remaining_samples, self.scheduler.job
        return min(remaining, job.due_index - self.collector.sample_count) if job else remaining

    def run_due_updates(self) -> None:
        if not self.collector.remaining_samples:
            super().run_due_updates()
        self._run_job(self.collector.sample_count)

    def _run_job(self, sample_index: float) -> None:
        while (job := self.scheduler.job) and job.due_index <= sample_index:
            if decision := self.scheduler.run_step(self.outputs):
                self._adopt_solution(decision)

    def _adopt_solution(self, decision: Decision) -> None:
        (solution, is_change), width, covariance = decision, len(self.unmixing), self.covariance
        outputs, window = (
            self.outputs.create_successor(solution, self.whitener.basis, width),
            solution.window,
        )
        if is_change:
            self.change_count += 1
            covariance.discount(0)
            covariance.add_moments(
                window.length,
                window.mean,
                window.covariance,
                covariance.mean if covariance.highpass else window.mean,
            )
            self.whitener.update_transform()
        elif self.reference.size and not self.change_count:
            unmixing, columns = self.reference
            indices, cosines = match_columns(columns.T, solution.mixing, unmixing)
            outputs.indices, outputs.gains = (
                assign_indices(indices, width),
                np.copysign(outputs.gains, cosines),
            )
        self._set_outputs(outputs)
        self._learn_peaks(window)
        # Catch up with the samples that have arrived since the job began.
        history = self.scheduler.history
        if history.is_complete and (rest := history.concatenate_samples(window.length)).size:
            self._track_window(Window(rest), window.mean)
            self._publish_transform()

    def set_fitted_outputs(self, outputs: Outputs, width: int, mismatch_count: int = 0) -> None:
        """Continue from `outputs` of a batch fit or a stored model, in a stream of this `width`."""
        noise = self.whitener.noise
        self.allocate_state(self.channel_count, width)
        self.whitener.noise = noise
        self.whitener.update_transform()
        self._set_outputs(outputs)
        self.scheduler.next_solve_age = float(MIN_KNOWN_SAMPLES * outputs.find_known().any())
        self.scheduler.mismatch_count = mismatch_count
        self.collector.start_window(*self.plan_window())

    def set_reference(self, unmixing: Array, covariance: Array) -> None:
        """Give later outputs the index and sign that their source has under `unmixing`."""
        self.reference = np.array([unmixing, compute_mixing(unmixing, covariance).T])[
            :, unmixing.any(axis=1)
        ]

    def finish_stream(self) -> None:
        """Learn from the last, partial window, and complete any solve."""
        super().run_due_updates()
        self._run_job(math.inf)
        self.scheduler.schedule_last_job(self.outputs)
        self._run_job(math.inf)

    def normalize_outputs(self) -> None:
        """Before anything is emitted: give the outputs unit variance, and the order of a fit."""
        outputs = self.outputs
        outputs.gains = np.copysign(outputs.variances**-0.5, outputs.gains)
        if not self.reference.size:
            outputs.indices = rank_outputs(outputs.estimate.unmixing, self.covariance.matrix)
        self._publish_transform()
