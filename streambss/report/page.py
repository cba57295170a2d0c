"""The report: one HTML page that loads no resource and runs no script."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from streambss.artifacts.events import ArtifactEvent
from streambss.artifacts.montage import Montage
from streambss.artifacts.names import SOURCES_NAME
from streambss.block import Array
from streambss.errors import import_optional
from streambss.io.formats.rttm import SpeakerTurn
from streambss.report import charts, scalp, svg_paths
from streambss.report.collector import EXCERPT_SAMPLES, ReportDataCollector
from streambss.report.summary import OutputSummary, Summary
from streambss.report.text import (
    describe_cleaning,
    describe_recording,
    format_cells,
    get_largest_weights,
)
from streambss.report.trace import Trace, center_rows

#: The name, start and stop of each sample range that the traces can be switched to.
type Views = list[tuple[str, int, int]]

# 3 dB below full scale, so that the browser's resampling does not clip.
PLAYER_PEAK_AMPLITUDE = 0.7
THUMBNAIL_STEP_COUNT = 120
CONTINUOUS_ARTIFACT_NAMES = {"heart", "mains", SOURCES_NAME}


def render_page(
    title: str,
    collector: ReportDataCollector,
    summary: Summary,
    turns: Sequence[SpeakerTurn] = (),
    events: Sequence[ArtifactEvent] = (),
) -> str:
    collector.flush_samples()
    samplerate, inputs, cleaned = summary.samplerate, collector.inputs, collector.cleaned
    views, has_matrix = _create_views(inputs), bool(summary.eigenvalues)
    weights = np.array([output.weights for output in summary.outputs])
    scalp_maps = scalp.draw_scalp_maps(collector.input_info, weights) if has_matrix else None
    sources = [_describe_source(output, collector, summary, views) for output in summary.outputs]
    duration = summary.samples / (samplerate or 1)
    offset = collector.template.start / (samplerate or 1)
    for index, source in enumerate(sources):
        spans = (np.array(span) - offset for track, *span in turns if track == index)
        source["turns"] = svg_paths.draw_spans(span / duration for span in spans)
        source["map"] = scalp_maps and scalp_maps[index]
    sources.sort(key=lambda source: -(source["output"].variance or 0))
    ticks = svg_paths.compute_frequency_ticks(collector.sources.power.shape[1], samplerate or 1)
    live_count = sum(output.live for output in summary.outputs)
    is_audio = collector.input_info.is_audio
    return _load_template(samplerate).render(
        title=title,
        summary=summary,
        description=describe_recording(summary),
        svg_paths=svg_paths,
        views=views,
        excerpt=(inputs.excerpt_start, inputs.excerpt_start + inputs.excerpt_length),
        findings=describe_cleaning(summary),
        noun="Source" if has_matrix else "Talker",
        ticks=ticks,
        grid=svg_paths.draw_grid(position for position, _ in ticks),
        cleaned=bool(cleaned),
        channels=_describe_channels(collector, summary, views, events),
        intervals={
            name: _draw_events(
                [each for each in events if each.trial_type == name], collector, views
            )
            for name in dict.fromkeys(event.trial_type for event in events)
        },
        mixed_player=is_audio and _encode_wav(inputs.excerpt[0], samplerate),
        cleaned_player=is_audio
        and cleaned
        and _encode_wav(cleaned.excerpt[0], samplerate, inputs.excerpt[:1]),
        sources=sources,
        eigenvalues=has_matrix
        and charts.plot_eigenvalues(np.array(summary.eigenvalues), live_count),
        convergence=has_matrix and charts.plot_convergence(*collector.convergence, samplerate),
    )


def _load_template(samplerate: float | None) -> Any:
    def format_time(index: int) -> str:
        if not samplerate:
            return f"sample {index:,}"
        return f"{index / samplerate:,.3f}".rstrip("0").rstrip(".") + " s"

    jinja2 = import_optional("jinja2", "report")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["time"] = format_time
    return environment.get_template("page.html")


def _describe_source(
    output: OutputSummary, collector: ReportDataCollector, summary: Summary, views: Views
) -> dict[str, Any]:
    index, trace = output.number - 1, collector.sources
    context = {
        "output": output,
        "cells": format_cells(output, summary.channels),
        "removed": output.number in (summary.removed or ()),
        "traces": None,
    }
    # Cleaning a room outputs its channels, and never the talkers themselves.
    if not (output.live and trace.sample_count):
        return context
    minima, maxima = trace.envelope
    # A talker has the input's scale. If silent in the excerpt, they must not be amplified.
    level_reference = None if output.weights else collector.inputs.excerpt
    is_audio = collector.input_info.is_audio
    return context | {
        "traces": _draw_traces([trace], index, views),
        "thumb": svg_paths.draw_envelopes(
            (minima[index], maxima[index]), step_count=THUMBNAIL_STEP_COUNT
        )[0],
        "spectrum": svg_paths.draw_spectrum(trace.power[index]),
        "weights": output.weights and svg_paths.draw_bars(np.array(output.weights)),
        "largest": get_largest_weights(output, summary.channels),
        "player": is_audio
        and _encode_wav(trace.excerpt[index], summary.samplerate, level_reference),
    }


def _describe_channels(
    collector: ReportDataCollector, summary: Summary, views: Views, events: Sequence[ArtifactEvent]
) -> list[dict[str, Any]]:
    """Return each channel's traces and, for a cleaning, its intervals and its two spectra."""
    traces = [collector.inputs, *filter(None, [collector.cleaned])]
    # Hum and heartbeats are corrected nearly throughout, and would hide the other intervals.
    events = [event for event in events if event.trial_type not in CONTINUOUS_ARTIFACT_NAMES]
    channel_names = Montage(collector.input_info.channels, len(summary.channels)).names
    channels = []
    for index, name in enumerate(summary.channels):
        powers = [trace.power[index] for trace in traces if collector.cleaned]
        own_events = [event for event in events if channel_names[index] in event.channels]
        channels.append(
            {
                "name": name,
                "traces": _draw_traces(traces, index, views),
                "intervals": _draw_events(own_events, collector, views),
                "spectra": [svg_paths.draw_spectrum(each, np.maximum(*powers)) for each in powers],
            }
        )
    return channels


def _draw_events(
    events: Sequence[ArtifactEvent], collector: ReportDataCollector, views: Views
) -> list[str]:
    """Return, for each view, the path that marks `events`."""
    spans = np.array([(each.sample, each.sample + each.sample_count) for each in events])
    spans = spans - collector.template.start
    return [svg_paths.draw_spans((spans - start) / (stop - start)) for _, start, stop in views]


def _create_views(trace: Trace) -> Views:
    views = [("Whole recording", 0, trace.sample_count)]
    if trace.excerpt_length < trace.sample_count:
        views.append(("Close-up", trace.excerpt_start, trace.excerpt_start + trace.excerpt_length))
    if trace.excerpt_length > EXCERPT_SAMPLES:
        middle = trace.excerpt_start + trace.excerpt_length // 2
        views.append(("Waveform", middle, middle + svg_paths.WIDTH // 2))
    return views


def _draw_traces(traces: list[Trace], row: int, views: Views) -> list[list[str]]:
    """Return, for each view, the path of one row of each trace."""
    envelopes = [(trace.envelope[0][row], trace.envelope[1][row]) for trace in traces]
    paths = [svg_paths.draw_envelopes(*envelopes)]
    for _, start, stop in views[1:]:
        segments = [
            trace.excerpt[row, start - trace.excerpt_start : stop - trace.excerpt_start]
            for trace in traces
        ]
        paths.append(svg_paths.draw_envelopes(*zip(segments, segments, strict=True)))
    return paths


def _encode_wav(
    samples: Array, samplerate: float | None, level_reference: Array | None = None
) -> bytes:
    """Return normalized audio. The peak of `level_reference` sets the gain if it is larger."""
    (centered,) = center_rows(samples[None])
    peak = np.abs(centered).max()
    if level_reference is not None:
        peak = max(peak, np.abs(center_rows(level_reference)).max())
    file, gain = io.BytesIO(), PLAYER_PEAK_AMPLITUDE / (peak or 1)
    soundfile.write(file, centered * gain, max(round(samplerate or 1), 1), "PCM_16", format="WAV")
    return file.getvalue()
