"""`artifacts.remove`: cleaning a stream that has had no analysis pass."""

import numpy as np
import pytest

import streambss as bss
from benchmarks import scenes
from streambss.artifacts import ArtifactRemover
from streambss.block import Block
from streambss.processor import describe_stream, process_blocks
from tests.support import synthetic_eeg as eeg
from tests.support.synthetic_eeg import NAMES, SAMPLERATE, clean_samples, compute_residual_ratio


def remove_artifacts(samples, drop, block_size=200):
    blocks = scenes.iter_chunks(samples, block_size)
    return np.concatenate(
        list(bss.artifacts.remove(blocks, drop, samplerate=SAMPLERATE, channel_names=NAMES))
    )


def test_stream_is_unchanged_until_detection_and_then_cleaned(rng):
    expected = eeg.generate_background(rng, 70) + rng.uniform(-1e4, 1e4, len(NAMES))
    added = eeg.generate_three_artifacts(rng, len(expected))
    cleaned = remove_artifacts(expected + added, ["blinks", "heart", "mains"])
    first, last = slice(5 * SAMPLERATE), slice(40 * SAMPLERATE, None)
    np.testing.assert_array_equal(cleaned[first], (expected + added)[first])
    assert compute_residual_ratio(cleaned[last], expected[last], added[last]) < 0.27


@pytest.mark.parametrize(
    ("name", "generate_artifact"), [("eyes", eeg.generate_glances), ("muscle", eeg.generate_muscle)]
)
def test_glances_and_muscle_are_removed_from_a_stream(rng, name, generate_artifact):
    expected = eeg.generate_background(rng)
    added, rows = generate_artifact(rng, len(expected)), slice(30 * SAMPLERATE, None)
    cleaned = remove_artifacts(expected + added, name)
    assert compute_residual_ratio(cleaned[rows], expected[rows], added[rows]) < 0.3


def test_stream_without_artifacts_is_unchanged(rng):
    samples = eeg.generate_background(rng, 30)
    names = ["blinks", "eyes", "heart", "mains", "muscle", "bad-channels"]
    np.testing.assert_array_equal(remove_artifacts(samples, names), samples)


def test_output_depends_on_no_more_of_the_future_than_its_latency(rng):
    samples = eeg.generate_background(rng, 25) + eeg.generate_blinks(rng, 25 * SAMPLERATE)
    length = 4321 - round(0.4 * SAMPLERATE)
    expected = remove_artifacts(samples, "blinks", 5000)
    assert not np.array_equal(expected[:length], samples[:length])
    np.testing.assert_allclose(
        remove_artifacts(samples[:4321], "blinks", 17)[:length], expected[:length]
    )


def test_live_remover_continues_exactly_from_its_state(rng):
    samples = eeg.generate_background(rng, 20) + eeg.generate_three_artifacts(rng, 20 * SAMPLERATE)
    stream, names = Block(samples, 0, SAMPLERATE, tuple(NAMES)), ["blinks", "heart", "mains"]
    original, restored = ArtifactRemover(names), ArtifactRemover(names)
    for remover in original, restored:
        remover.configure_stream(describe_stream(stream))
    original.push_block(stream.slice_rows(0, 3111))
    restored.set_state(original.get_state())
    tail = [stream.slice_rows(3111, len(stream))]
    expected, actual = (
        np.vstack(list(process_blocks(each, tail))) for each in (original, restored)
    )
    np.testing.assert_array_equal(actual, expected)
    assert restored.get_diagnostics() == original.get_diagnostics()
    assert not original.get_diagnostics().missing_artifacts


def test_live_output_does_not_depend_on_chunking(rng):
    samples = eeg.generate_background(rng, 20) + eeg.generate_three_artifacts(rng, 20 * SAMPLERATE)
    samples[16 * SAMPLERATE :, 5] += 500 * rng.normal(size=4 * SAMPLERATE)
    drop = ["blinks", "heart", "mains", "bad-channels"]
    small, large = (remove_artifacts(samples, drop, size) for size in (17, 5000))
    np.testing.assert_allclose(small, large, atol=1e-6)


def test_model_follows_a_cap_that_slips(rng):
    expected = eeg.generate_background(rng, 200)
    blinks = np.vstack(
        [eeg.generate_blinks(rng, 100 * SAMPLERATE, centre=(x, 1.2)) for x in (-0.25, 0.25)]
    )
    cleaned, rows = remove_artifacts(expected + blinks, "blinks"), slice(150 * SAMPLERATE, None)
    assert compute_residual_ratio(cleaned[rows], expected[rows], blinks[rows]) < 0.3


def test_start_indices_and_carried_columns_are_kept_across_lost_samples(rng):
    samples = eeg.generate_background(rng, 10)
    stream = Block(samples, 0, SAMPLERATE, carried=np.arange(len(samples))[:, None])
    blocks = [stream.slice_rows(start, start + 70) for start in range(0, len(samples), 100)]
    with bss.artifacts.remove(blocks, ["blinks", "heart"]) as cleaned:
        outputs = list(cleaned)
    assert sum(map(len, outputs)) == sum(map(len, blocks))
    for block in outputs:
        np.testing.assert_array_equal(block.carried[:, 0], block.start + np.arange(len(block)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"drop": "blink"}, "expected a source number or one of blinks"),
        ({"drop": "heart"}, "needs a sample rate"),
        ({"drop": "mains", "samplerate": 200, "channel_names": ["a"]}, "one name for each column"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(bss.InputError, match=message):
        list(bss.artifacts.remove([np.zeros((10, 2))], **arguments))


@pytest.mark.parametrize("samplerate", [1, 30, 200, 3000])
@pytest.mark.parametrize("length", [1, 70, 700, 7000])
@pytest.mark.parametrize("value", [0.0, 5.0, np.nan, "noise"])
def test_degenerate_input_is_unchanged(rng, samplerate, length, value):
    samples = rng.normal(size=(length, 3)) if value == "noise" else np.full((length, 3), value)
    drop = "blinks,eyes,heart,mains,muscle,bad-channels"
    result = clean_samples(samples, drop, ["Fp1", "F8", "Oz"], samplerate)
    np.testing.assert_array_equal(result.samples, samples)
