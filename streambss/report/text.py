"""A summary as sentences and table cells, for both the terminal and the report."""

from collections.abc import Iterable, Sequence

from streambss.artifacts.names import SOURCES_NAME
from streambss.diagnostics import ProcessorDiagnostics
from streambss.report.summary import NOISE_LABEL, ArtifactRecord, OutputSummary, Summary

# More rows would scroll the rest of the summary off a terminal.
MAX_TABLE_ROWS = 16


def describe_recording(summary: Summary) -> list[str]:
    """Return sentences on the recording and on how it was separated."""
    live_count = sum(output.live for output in summary.outputs)
    duration = f" ({summary.samples / summary.samplerate:,.1f} s)" if summary.samplerate else ""
    length = f"{summary.samples:,} samples{duration}"
    mixing = {
        "room": "a room, separated with " + ("fixed filters" if summary.fixed else "filters"),
        "instant": "instantaneous, "
        + ("one fixed matrix" if summary.fixed else "followed in time"),
        "auto": "not decided",
    }[summary.mixing]
    noise_count = sum(output.label == NOISE_LABEL for output in summary.outputs)
    counts = _pluralize_noun(
        live_count - noise_count, "talker" if summary.mixing == "room" else "source"
    )
    if noise_count:
        counts += f" and {_pluralize_noun(noise_count, 'other sound')}"
    lines = [f"{counts} in {length}.", f"Mixing: {mixing}."]
    if not summary.outputs:
        lines = [f"{len(summary.channels)} channels, {length}."]
    if summary.model:
        lines.append(
            f"The diagnostics are those of the recording that {summary.model} learned from."
        )
    if summary.changes:
        lines.append(f"Changes of mixing: {summary.changes}; outputs may have swapped at each.")
    if summary.gaps:
        outcome = "they were not learned from, and stay gaps"
        if summary.removed is not None:
            outcome = "their other values were cleaned"
        lines.append(f"Rows with gaps: {summary.gaps:,}; {outcome}.")
    if summary.carried:
        columns = ", ".join(f"{each['name']} ({each['reason']})" for each in summary.carried)
        lines.append(f"Not separated: {columns}; --pick overrules.")
    if summary.breaks:
        missing_seconds = sum(seconds for _, seconds in summary.breaks)
        lines.append(
            f"Breaks in the recording: {len(summary.breaks):,}, of {missing_seconds:g} s in all."
        )
    if summary.limited:
        lines.append(f"Samples in which a click was limited: {summary.limited:,}.")
    return lines


def _pluralize_noun(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def describe_cleaning(summary: Summary) -> list[str]:
    """Return sentences on the artefacts, and on what was removed."""
    lines = [_describe_artifact(each, summary) for each in summary.artifacts]
    if summary.removed is None:
        return lines
    has_removed_artifact = any(each.variance_removed is not None for each in summary.artifacts)
    # A source that is mostly an artefact is not removed whole, and has been named above.
    labelled = {
        n for each in summary.artifacts if each.variance_removed is not None for n in each.sources
    }
    numbers = [number for number in summary.removed if number not in labelled]
    if summary.outputs and (numbers or not has_removed_artifact):
        lines.append(f"Sources taken out: {format_ranges(numbers) or 'none'}.")
    if summary.variance_removed is not None and (summary.removed or has_removed_artifact):
        lines.append(f"Variance removed: {summary.variance_removed:z.1%}.")
    return lines + summary.notes


def describe_live_cleaning(diagnostics: ProcessorDiagnostics) -> tuple[str, ...]:
    """Return short sentences on what is being removed, and what has not been detected yet."""
    notes = [
        f"Taking out {each.name}." for each in diagnostics.artifacts if each.name != SOURCES_NAME
    ]
    if diagnostics.missing_artifacts:
        notes.append(f"Looking for {', '.join(diagnostics.missing_artifacts)}.")
    return tuple(notes)


def _describe_artifact(artifact: ArtifactRecord, summary: Summary) -> str:
    location = f"source{'s' * (len(artifact.sources) > 1)} {format_ranges(artifact.sources)}"
    if not artifact.sources:
        location = "spread over many sources"
    elif not artifact.exact:
        location = f"mostly {location}"
    subject = f"{artifact.name} ({location})" if summary.outputs else artifact.name
    if artifact.variance_removed is None:
        return f"Found {subject}: {artifact.reason}."
    length = artifact.corrected_samples
    duration = (
        f"{length / summary.samplerate:,.1f} s" if summary.samplerate else f"{length:,} samples"
    )
    outcome = f"Corrected {duration} in {_pluralize_noun(artifact.event_count, 'interval')}"
    if artifact.residual_fraction is not None:
        outcome += f"; about {artifact.residual_fraction:.0%} of its amplitude remains"
    return f"Took out {subject}: {artifact.reason}. {outcome}."


def format_ranges(values: Iterable[int]) -> str:
    """Return ascending integers with consecutive runs abbreviated, as in "1, 4-9"."""
    runs: list[list[int]] = []
    for value in values:
        if runs and value == runs[-1][-1] + 1:
            runs[-1].append(value)
        else:
            runs.append([value])
    return ", ".join(
        f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs
    )


def get_largest_weights(output: OutputSummary, channels: Sequence[str]) -> list[tuple[str, float]]:
    """Return (name, weight) for the channels in which a source is largest."""
    return [(channels[number - 1], output.weights[number - 1]) for number in output.largest_in]


def format_cells(output: OutputSummary, channels: Sequence[str]) -> dict[str, str]:
    """Return one output's table cells by heading. A cell that does not apply is empty."""
    if not output.live:
        return {"Source": str(output.number), "Kind": "silent"}
    # With few channels the largest is enough; with many, the next ones locate the source.
    largest = get_largest_weights(output, channels)[: max(1, len(channels) // 4)]
    interference, seconds = output.interference_db, output.speaking_seconds
    return {
        "Source": str(output.number),
        "Label": output.label or "",
        "Kind": output.kind if output.microphone is None else "",
        "Strength": "" if output.strength is None else f"{output.strength:.3g}",
        "Speaks for": "" if seconds is None else f"{seconds:,.1f} s",
        "Nearest": "" if output.microphone is None else channels[output.microphone - 1],
        "Settled" if output.microphone is None else "Told apart": "yes" if output.settled else "no",
        "Interference": "unknown" if interference is None else f"{interference:z.0f} dB",
        "Linked": format_ranges(sorted(output.linked)),
        "Largest in": ", ".join(name for name, _ in largest),
    }


def format_table(summary: Summary) -> tuple[list[str], list[list[str]]]:
    """Return the headings of the columns that are not empty, and a row for each output.

    A long table has one row for all silent outputs, and after cleaning only the outputs that were
    removed or labelled.
    """
    outputs = summary.outputs
    if summary.removed is not None and len(outputs) > MAX_TABLE_ROWS:
        outputs = [output for output in outputs if output.label or output.number in summary.removed]
    rows = [format_cells(output, summary.channels) for output in outputs]
    if len(rows) > MAX_TABLE_ROWS and (silent_count := sum(not output.live for output in outputs)):
        rows = [row for row, output in zip(rows, outputs, strict=True) if output.live]
        rows.append({"Source": f"{silent_count:,} more", "Kind": "silent"})
    all_headings = max(rows, key=len, default={})
    headings = [heading for heading in all_headings if any(row.get(heading) for row in rows)]
    return headings, [[row.get(heading) or "-" for heading in headings] for row in rows]
