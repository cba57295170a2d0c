"""The processor that removes artefacts and numbered sources, from files and live streams.

Each sample passes through these steps:

1. The hum canceller and the channel monitor, which are causal. They run whenever a later step
   needs samples without hum and faults, but change the output only if their artefact is requested.
2. The models that need lookahead, on overlapping windows: heart, blinks, eyes, like, muscle.
3. The numbered sources, which are estimated from what is left, so that nothing is removed twice.

The output is the input minus the corrections, so a sample with no correction is unchanged.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from streambss._util.buffers import BlockQueue
from streambss._util.state import Stateful, get_state, set_state
from streambss.artifacts.analysis import AnalysisBuffer
from streambss.artifacts.audit import CleaningAudit
from streambss.artifacts.background import BackgroundDetector, load_dependencies
from streambss.artifacts.bad_channels import ChannelModel, ChannelMonitor
from streambss.artifacts.detection import Detections, detect_artifacts, sort_window_names
from streambss.artifacts.inputs import InputSelector
from streambss.artifacts.mains import HumCanceller, MainsModel
from streambss.artifacts.names import SOURCES_NAME, check_name
from streambss.artifacts.sources import SourceSubspace
from streambss.artifacts.windows import Window, WindowBuffer, WindowEstimator
from streambss.block import Array, Block, as_samples, find_gaps
from streambss.diagnostics import ProcessorDiagnostics
from streambss.processor import OpenBlocks, StreamInfo, extract_state, prefix_state


class ArtifactRemover(Stateful):
    """Subtracts artefacts from a stream's channels, only where they occur.

    After `analyze_recording`, the artefacts are corrected from the first sample. Otherwise samples
    pass unchanged until an artefact has been detected, and the models follow the stream.

    Parameters
    ----------
    names : iterable of str
        Any of "blinks", "eyes", "heart", "mains", "muscle", "bad-channels" and "like:CHANNEL".
    sources : SourceSubspace, optional
        Separated sources to remove as well.
    unmixing : ndarray of shape (sources, channels), optional
        The sources that `Artifact.sources` refers to.
    keeps_events : bool
        Fill `Artifact.events`. The state then grows with the number of events.
    """

    output_info: StreamInfo
    transient_attributes = ("_unmixing", "_keeps_events")

    def __init__(
        self,
        names: Iterable[str] = (),
        sources: SourceSubspace | None = None,
        *,
        unmixing: Array | None = None,
        keeps_events: bool = False,
    ) -> None:
        self.names = tuple(dict.fromkeys(map(check_name, names)))
        self._sources, self._unmixing, self._keeps_events = sources, unmixing, keeps_events
        self._recording_detections: Detections | None = None

    @property
    def latency_samples(self) -> int:
        return self._windows.latency_samples if self._windows else 0

    def analyze_recording(self, input_info: StreamInfo, open_blocks: OpenBlocks) -> None:
        if not self.names:
            return
        inputs = InputSelector(input_info, self.names)
        buffer = AnalysisBuffer(inputs.montage, inputs.samplerate, is_live=False)
        for block in open_blocks():
            buffer.push_samples(inputs.extract_samples(block))
        buffer.flush_samples()
        self._recording_detections = detect_artifacts(
            buffer.take_snapshot(), self.names, inputs.reference_indices, self._unmixing
        )

    def configure_stream(self, input_info: StreamInfo) -> StreamInfo:
        self.output_info, self._inputs = input_info, InputSelector(input_info, self.names)
        montage, samplerate = self._inputs.montage, self._inputs.samplerate
        width, self._queue = len(montage.names), BlockQueue()
        self._canceller = HumCanceller(width, samplerate)
        self._monitor = self._create_monitor()
        self._windows = None
        if window_names := sort_window_names(self.names):
            windows = WindowBuffer(window_names, samplerate, 3 * width, is_live=input_info.is_live)
            self._windows = windows
            self._estimator = WindowEstimator(
                window_names, samplerate, (windows.fade_length, width)
            )
        source_indices = self._sources.indices if self._sources else ()
        self._audit = CleaningAudit(
            input_info, montage, self.names, source_indices, self._keeps_events
        )
        self._detector = None
        if self.names and self._recording_detections is None:
            detect = partial(
                detect_artifacts,
                names=self.names,
                reference_indices=self._inputs.reference_indices,
                unmixing=self._unmixing,
            )
            buffer = AnalysisBuffer(montage, samplerate, is_live=True)
            self._detector = BackgroundDetector(buffer, self.names, detect)
            if input_info.is_live:
                load_dependencies()
        self._set_detections(self._recording_detections or Detections(), is_stream_start=True)
        return input_info

    def _create_monitor(self) -> ChannelMonitor | None:
        """Return a monitor if some correction combines channels, and could spread a fault."""
        sources, montage = self._sources, self._inputs.montage
        monitor = ChannelMonitor(len(montage.names), self._inputs.samplerate)
        if sources and not (sources.is_fitted_to_input or self.output_info.is_audio):
            monitor.set_model(sources.create_channel_model(montage))
            return monitor
        return monitor if set(self.names) - {"mains"} else None

    def _set_detections(self, detections: Detections, is_stream_start: bool = False) -> None:
        self._detections = detections
        if isinstance(model := detections.models.get("mains"), MainsModel):
            self._canceller.set_model(model, model.initial_amplitudes if is_stream_start else None)
        if self._monitor and isinstance(
            model := detections.models.get("bad-channels"), ChannelModel
        ):
            if self._sources and "bad-channels" not in self.names:
                is_monitored = self._sources.create_channel_model(self._inputs.montage).is_monitored
                model = replace(model, is_monitored=model.is_monitored & is_monitored)
            self._monitor.set_model(model)

    def push_block(self, block: Block) -> list[Block]:
        block = replace(block, data=as_samples(block.data, self.output_info.channel_count))
        if self.output_info.gaps == "raise":
            find_gaps(block.data, "raise", block.start)
        self._queue.append_block(block)
        samples, outputs = self._inputs.extract_samples(block), []
        while len(samples):
            # The models change only at the end of an analysis frame.
            count = self._detector.remaining_capacity if self._detector else len(samples)
            part, samples = samples[:count], samples[count:]
            outputs += self._process_samples(part)
            if self._detector and (result := self._detector.push_samples(part)):
                self._set_detections(self._detections.merge_with(result))
        return outputs

    def flush_blocks(self) -> list[Block]:
        return self._correct_windows(self._windows.flush_rows()) if self._windows else []

    def _process_samples(self, samples: Array) -> list[Block]:
        """Split `samples` into a repaired signal, hum and faults, and correct what is due."""
        has_hum = "mains" in self._detections.models
        hum = (
            self._canceller.estimate_hum(samples)
            if has_hum
            else np.broadcast_to(0.0, samples.shape)
        )
        if self._monitor:
            repaired, faults = self._monitor.repair_samples(samples, hum)
        else:
            repaired, faults = samples - hum, 0 * samples
        if not self._windows:
            return self._correct_rows(repaired, hum, faults, {})
        return self._correct_windows(self._windows.push_rows(np.hstack([repaired, hum, faults])))

    def _correct_windows(self, windows: Iterable[Window]) -> list[Block]:
        outputs = []
        for window in windows:
            repaired, hum, faults = np.hsplit(window.rows, 3)
            estimates = self._estimator.estimate_artifacts(
                self._detections.models,
                window._replace(rows=repaired),
                None if "bad-channels" in self.names else faults,
            )
            due = slice(window.start, window.stop)
            outputs += self._correct_rows(repaired[due], hum[due], faults[due], estimates)
        return outputs

    def _correct_rows(
        self, repaired: Array, hum: Array, faults: Array, estimates: dict[str, Array]
    ) -> list[Block]:
        """Return the oldest queued rows, minus the `estimates` and the other requested parts."""
        montage, count = self._inputs.montage, self.output_info.channel_count
        is_empty, is_replaced = np.isnan(faults), np.zeros(faults.shape, bool)
        if self._monitor and "bad-channels" in self.names:
            is_replaced = (faults != 0) & self._monitor.is_predictable & montage.is_head
            is_replaced[is_empty.mean(axis=1) > 0.5] = False
        is_corrected = montage.is_writable & (is_replaced | ~is_empty)
        corrections = {name: estimate * is_corrected for name, estimate in estimates.items()}
        if self._sources:
            remaining = repaired - sum(estimates.values()) + (0 if "mains" in self.names else hum)
            estimate = self._sources.estimate_artifact(remaining[:, :count])
            corrections[SOURCES_NAME] = estimate * is_corrected[:, :count]
        if "mains" in self.names and "mains" in self._detections.models:
            corrections["mains"] = hum * (is_corrected & ~is_replaced)

        outputs, start = [], 0
        for block in self._queue.pop_segments(self._queue.sample_count - len(repaired)):
            rows = np.s_[start : start + len(block), :count]
            start += len(block)
            own = {name: correction[rows] for name, correction in corrections.items()}
            samples, total = block.data, sum(own.values())
            if is_replaced[rows].any():
                samples = np.where(is_replaced[rows], repaired[rows], samples)
                own["bad-channels"] = np.where(is_replaced[rows], block.data - repaired[rows], 0)
            self._audit.add_block(block, own)
            outputs.append(
                replace(block, data=(samples - total).astype(block.data.dtype, copy=False))
            )
        return outputs

    def get_diagnostics(self) -> ProcessorDiagnostics:
        diagnostics = self._audit.create_diagnostics(self._detections)
        return replace(diagnostics, problems=self._describe_failed_channels())

    def _describe_failed_channels(self) -> tuple[str, ...]:
        """Return a sentence on the channels whose faults remain in the output, if there are any."""
        if not self._monitor:
            return ()
        montage, is_failed = self._inputs.montage, self._monitor.has_lasting_fault
        if isinstance(model := self._detections.models.get("bad-channels"), ChannelModel):
            is_failed = is_failed | model.is_unusable
        outcome = "kept out of the other channels"
        if "bad-channels" in self.names:
            is_failed = is_failed & ~(self._monitor.is_predictable & montage.is_head)
            outcome = "not predictable from the other channels"
        names = [montage.names[k] for k in np.flatnonzero(is_failed & montage.is_writable)]
        return (f"Failed or noisy, and {outcome}: {', '.join(names)}.",) if names else ()

    def get_state(self) -> dict[str, Array]:
        return {
            **get_state(self),
            **self._queue.get_state(),
            **prefix_state("detections", self._detections.get_state(self.names)),
            **prefix_state("audit", self._audit.get_state()),
            **prefix_state("detector", self._detector.get_state() if self._detector else {}),
        }

    def set_state(self, state: Mapping[str, Array]) -> None:
        detections = Detections.from_state(self.names, extract_state("detections", state))
        detector_state = extract_state("detector", state)
        self._recording_detections = None if detector_state else detections
        self.configure_stream(self.output_info)
        self._set_detections(detections)
        set_state(self, state)
        self._queue.set_state(state, self.output_info.create_empty_block())
        self._audit.set_state(extract_state("audit", state))
        if self._detector:
            self._detector.set_state(detector_state)
