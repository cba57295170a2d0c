"""The loop of a live run: each block through the processor, into the speakers, files and LSL."""

import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Self

from streambss.block import Block, count_gaps
from streambss.errors import DeviceError, InputError
from streambss.io.devices.capture import Capture
from streambss.io.devices.lsl import LslOutlet
from streambss.io.devices.speakers import scale_to_input_level
from streambss.io.writer import Writer
from streambss.jobs.cleaning import check_cleaning_job, needs_separator
from streambss.jobs.live.monitor import Monitor
from streambss.jobs.live.status import LevelMeter, Status
from streambss.jobs.live.turns import LiveTurnWriter
from streambss.jobs.processors import create_selector
from streambss.jobs.results import save_events
from streambss.jobs.spec import Job
from streambss.pipeline.latency import FixedLatencyBuffer
from streambss.pipeline.scaling import InputLevelScaler
from streambss.pipeline.settings import SeparationSettings
from streambss.pipeline.warmup import warm_up_jit
from streambss.processor import Content, ProcessorChain, describe_stream
from streambss.report.summary import Summary, create_summary, get_channel_names
from streambss.report.text import describe_live_cleaning

# Often enough to look smooth, and a small fraction of the work.
STATUS_INTERVAL_SECONDS = 0.1
# A source that has sent only zeros for this long is reported as muted.
MUTE_TIMEOUT_SECONDS = 1.0
# For this long, outputs that are still mixed are shown as learning rather than as a problem.
CONVERGENCE_GRACE_SECONDS = 8.0
MUTED_PROBLEM = "Only zeros are arriving. Is the input muted, or closed to this program?"


@dataclass(frozen=True)
class Sinks:
    """The destinations of the samples, named as the command's flags. `play` counts from 1."""

    record: str | None = None
    record_input: str | None = None
    play: int | None = None
    output_device: str | None = None
    lsl_out: str | None = None


class LiveSession(ExitStack):
    """One run of a job on a live source. Construction compiles the kernels; entry opens the sinks.

    Attributes
    ----------
    sample_count : int
        The samples that have been processed.
    """

    def __init__(self, job: Job, source: Capture, sinks: Sinks) -> None:
        super().__init__()
        self.source, self._job, self._sinks = source, job, sinks
        self._input_info = describe_stream(source.template)
        self._turn_writer = LiveTurnWriter(job.turns, job.recording_name) if job.turns else None
        self._configure_processor()
        output_info = self._processor.output_info
        self.is_recording = bool(sinks.record or sinks.record_input)
        self.input_names = get_channel_names(self._input_info)
        self.output_names = get_channel_names(output_info)
        if (sinks.play or 0) > output_info.channel_count:
            raise InputError(
                f"there is no output {sinks.play} to play; "
                f"expected a number from 1 to {output_info.channel_count}"
            )
        self.monitor = Monitor(sinks.output_device, source.samplerate, sinks.play)
        self._playback = FixedLatencyBuffer(output_info, self._processor.latency_samples)
        self._input_meter = LevelMeter(source.samplerate)
        self._output_meter = LevelMeter(source.samplerate)
        self._status: Status | None = None
        self.sample_count = self._gap_count = 0
        self._has_signal = False

    def _configure_processor(self) -> None:
        job, input_info = self._job, self._input_info
        on_turn = self._turn_writer.pending_turns.append if self._turn_writer else None
        check_cleaning_job(job, input_info, is_rereadable=False)
        selector = create_selector(
            job, input_info, SeparationSettings.create_matrix_processor, on_turn
        )
        if job.fixed and not (job.settings.model or (job.cleaning and job.cleaning.has_only_names)):
            raise InputError(
                "--fixed, --keep and numbers in --drop need a --model when live, because only a "
                "model fixes the order of the sources; create one with --save-model, or drop "
                "artefacts by name, such as blinks"
            )
        # At the input's level, audio does not jump when a matrix takes over from a room.
        scalers = [InputLevelScaler()] if input_info.is_audio else []
        self._selector, self._processor = selector, ProcessorChain([selector, *scalers])
        self._processor.configure_stream(input_info)
        if not job.cleaning or needs_separator(job):
            warm_up_jit(selector.settings, input_info)
        self._processor.push_block(self.source.template)
        self._processor.get_diagnostics()

    @property
    def status(self) -> Status | None:
        """The latest status, for any thread. Its loss count is current even if a sink blocks."""
        return self._status and replace(self._status, lost_count=self.source.lost)

    def __enter__(self) -> Self:
        sinks, output_info = self._sinks, self._processor.output_info
        template = replace(
            self.source.template,
            data=output_info.create_empty_block().data,
            channel_names=output_info.channel_names,
        )
        with ExitStack() as stack:

            def open_writer(path: str | None, content: Content, template: Block) -> Writer | None:
                if path is None:
                    return None
                writer = Writer(path, overwrite=self._job.force, kind=content, live=True)
                # With an empty block, a format that cannot hold the stream fails before the start.
                stack.enter_context(writer).append(template)
                return writer

            self._output_writer = open_writer(sinks.record, output_info.content, template)
            self._input_writer = open_writer(sinks.record_input, "channels", self.source.template)
            self._outlet = None
            if sinks.lsl_out is not None:
                self._outlet = LslOutlet(sinks.lsl_out, template, output_info.content)
                stack.callback(self._outlet.close)
            if self._turn_writer:
                stack.enter_context(self._turn_writer)
            stack.enter_context(self.monitor)
            self.enter_context(stack.pop_all())
        return self

    def process_stream(self) -> None:
        """Run until the source ends. If it fails, its samples are written before the error."""
        status_time, busy_seconds = time.monotonic(), 0.0
        with closing(self.source.__iter__()) as blocks:
            try:
                for block in blocks:
                    start_time = time.monotonic()
                    self._process_block(block)
                    now = time.monotonic()
                    busy_seconds += now - start_time
                    if now - status_time >= STATUS_INTERVAL_SECONDS:
                        load = busy_seconds / (now - status_time)
                        self._update_status(block, load, now - start_time)
                        status_time, busy_seconds = now, time.monotonic() - now
            except DeviceError:
                self._flush_outputs()
                raise
        self._flush_outputs()

    def _flush_outputs(self) -> None:
        self._write_outputs(self._processor.flush_blocks())
        if self._turn_writer and self.sample_count:
            self._turn_writer.write_turns(self._processor.get_diagnostics().talkers)

    def _process_block(self, block: Block) -> None:
        if self._input_writer:
            self._input_writer.append(block)
        self.sample_count += len(block)
        self._gap_count += count_gaps(block)
        outputs = self._processor.push_block(block)
        audible = self._playback.delay_outputs(map(scale_to_input_level, outputs), len(block))
        self.monitor.play_samples(block.data, audible)
        self._write_outputs(outputs)
        self._input_meter.add_samples(block.data)
        self._output_meter.add_samples(audible)
        self._has_signal = self._has_signal or bool(block.data.any())

    def _write_outputs(self, blocks: list[Block]) -> None:
        for block in blocks:
            if self._outlet:
                self._outlet.append(block, self.source.start_time)
            if self._output_writer:
                self._output_writer.append(block)

    @property
    def _latency_seconds(self) -> float:
        """From the capture of a block's last sample to its output."""
        return self.source.latency + self._playback.latency_samples / self.source.samplerate

    def _update_status(self, block: Block, load: float, processing_seconds: float) -> None:
        elapsed_seconds = (block.start + len(block)) / self.source.samplerate
        diagnostics = self._processor.get_diagnostics()
        if self._turn_writer and self._turn_writer.pending_turns:
            self._turn_writer.write_turns(diagnostics.talkers)
        if self._job.cleaning:  # The outputs are channels, which have no diagnosis.
            diagnostics = replace(
                diagnostics, outputs=(), speaking=(), notes=describe_live_cleaning(diagnostics)
            )
        if elapsed_seconds < CONVERGENCE_GRACE_SECONDS:
            outputs = tuple(replace(output, problem=None) for output in diagnostics.outputs)
            diagnostics = replace(diagnostics, outputs=outputs, problems=())
        if not self._has_signal and elapsed_seconds > MUTE_TIMEOUT_SECONDS:
            diagnostics = replace(diagnostics, problems=(MUTED_PROBLEM,))
        delay_seconds = len(block) / self.source.samplerate + processing_seconds
        delay_seconds += self._latency_seconds + self.monitor.delay_seconds
        levels = self._input_meter.compute_levels(), self._output_meter.compute_levels()
        self._status = Status(
            elapsed_seconds, *levels, diagnostics, load, delay_seconds, self.source.lost
        )

    def save_results(self) -> Summary:
        """Write the model and the events if the job asks for them, and return the summary."""
        diagnostics, model = self._processor.get_diagnostics(), self._job.settings.model
        summary = create_summary(
            diagnostics, self._input_info, self.sample_count, self._gap_count, model
        )
        if self._job.save_model:
            self._selector.separator.save(self._job.save_model)
        save_events(self._job, self._selector)
        return summary
