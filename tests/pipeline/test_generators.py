"""`separate` and `remove_sources` on streams that the user produces."""

import asyncio
import threading
from dataclasses import replace
from functools import cache

import numpy as np
import psutil
import pytest
from scipy import signal

import streambss as bss
from streambss import artifacts
from streambss.metrics import si_sdr
from streambss.room.simulate import simulate_room
from streambss.synthetic import conversation

SAMPLERATE = 16_000
# By this time each talker has spoken, so a causal separator knows both.
LATE = slice(8 * SAMPLERATE, None)
MIXING = np.array([[1.0, 0.5, 0.2], [0.7, -1.0, 0.3], [-0.2, 0.4, 0.9]])


@cache
def simulate_talkers(count=2, seconds=14):
    return simulate_room(0.02 * conversation(count, seconds)[0], SAMPLERATE, microphones=2)


@cache
def mix_sensors(length=30_000):
    rng = np.random.default_rng(0)
    sources = np.column_stack([rng.uniform(-1, 1, (length, 2)), rng.laplace(size=length)])
    return sources @ MIXING.T + [10, -3, 0], sources


def split_rows(samples, length=160):
    return (samples[start : start + length] for start in range(0, len(samples), length))


def concatenate_all(blocks):
    return np.concatenate([block.data for block in blocks])


@cache
def score_explicit_room():
    mixture, images = simulate_talkers()
    tracks = bss.separate(split_rows(mixture), samplerate=SAMPLERATE, mixing="room")
    return si_sdr(images[LATE], concatenate_all(tracks)[LATE])


@pytest.mark.parametrize("form", ["arrays", "blocks", "user stage"])
def test_room_is_detected_in_any_source_of_blocks(form):
    mixture, images = simulate_talkers()
    blocks = (bss.Block(data, samplerate=SAMPLERATE) for data in split_rows(mixture))
    if form == "arrays":
        outputs = bss.separate(split_rows(mixture), samplerate=SAMPLERATE)
    elif form == "blocks":
        outputs = bss.separate(blocks)
    else:
        outputs = bss.separate(replace(block, data=2 * block.data) for block in blocks)
    outputs = list(outputs)
    assert [block.start for block in outputs] == np.cumsum([0, *map(len, outputs[:-1])]).tolist()
    assert {block.samplerate for block in outputs} == {SAMPLERATE}
    scores = si_sdr(images[LATE], concatenate_all(outputs)[LATE])
    assert (scores > score_explicit_room() - 1).all() and scores.mean() > 8


def test_gaussian_resonances_at_an_audio_rate_are_not_taken_for_a_noise_floor():
    rng = np.random.default_rng(0)
    filters = (signal.iirpeak(frequency, 20, SAMPLERATE) for frequency in (700, 1900, 4100))
    sources = np.column_stack([signal.lfilter(*ba, rng.normal(size=80_000)) for ba in filters])
    outputs = bss.separate(split_rows(sources @ MIXING.T, 1000), samplerate=SAMPLERATE)
    assert si_sdr(sources[-30_000:], concatenate_all(outputs)[-30_000:]).min() > 25


def test_sensor_rate_goes_straight_to_a_matrix():
    samples, _ = mix_sensors()
    outputs = bss.separate(split_rows(samples, 1000), samplerate=250, channel_names=list("abc"))
    np.testing.assert_allclose(
        concatenate_all(outputs), bss.Separator().process(samples), atol=1e-9
    )


def test_speaking_can_be_read_from_the_first_block():
    separation, speakers = bss.Separation(), set()
    blocks = split_rows(simulate_talkers()[0], 800)
    for _ in bss.separate(blocks, samplerate=SAMPLERATE, state=separation):
        assert separation.speaking_ == separation.separator.speaking_
        speakers |= set(np.flatnonzero(separation.speaking_))
    assert speakers == {0, 1}


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (np.zeros(160), r"shape \(160,\).*reshape\(-1, channel_count\)"),
        ((0.5, np.zeros((160, 2))), r"tuple of \(float, ndarray\).*carried="),
        ((np.zeros(160), np.zeros(160)), r"tuple of \(ndarray, ndarray\)"),
        ([0.5, np.zeros((160, 2))], "ragged list"),
        (bytes(640), "np.frombuffer"),
        (None, "NoneType"),
    ],
)
@pytest.mark.parametrize("generator", [bss.separate, bss.covariance, bss.refine])
def test_invalid_item_error_shows_the_expected_form(generator, item, message):
    with pytest.raises(bss.InputError, match=message) as raised:
        next(generator([item]))
    assert "(samples, channels)" in str(raised.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"samplerate": -1}, "samplerate"),
        ({"channel_names": "ab"}, "channel_names"),
        ({"progress": True}, "progress"),
        ({"state": "model.npz"}, "load_model"),
        ({"state": bss.Separation(), "fixed": True}, "fixed=True would be ignored"),
    ],
)
def test_arguments_are_validated_at_the_call(arguments, message):
    with pytest.raises(bss.InputError, match=message):
        bss.separate([], **arguments)


def test_channel_name_count_must_match():
    with pytest.raises(bss.InputError, match="has 2 names; expected 3"):
        next(bss.separate([mix_sensors()[0]], channel_names=["a", "b"]))


def test_fixed_matrix_model_is_applied_without_learning(tmp_path):
    samples, _ = mix_sensors()
    bss.Separator().fit(samples[:10_000]).save(tmp_path / "model")
    model = bss.load_model(tmp_path / "model")
    expected = model.transform(samples)
    outputs = bss.separate(split_rows(samples, 777), state=model, fixed=True)
    np.testing.assert_allclose(concatenate_all(outputs), expected, atol=1e-12)
    assert model.n_samples_seen_ == 10_000


def test_fixed_room_model_is_applied_without_learning(tmp_path):
    mixture, images = simulate_talkers()
    bss.RoomSeparator(SAMPLERATE).fit_blocks([mixture], fixed=True).save(tmp_path / "before")
    model = bss.load_model(tmp_path / "before")
    outputs = bss.separate(split_rows(mixture, 4000), state=model, fixed=True)
    assert si_sdr(images, concatenate_all(outputs)).min() > 15
    model.save(tmp_path / "after")
    before, after = (np.load(tmp_path / name)["covariances"] for name in ("before", "after"))
    np.testing.assert_array_equal(after, before)


def test_fixed_without_a_state_fits_a_list_and_rejects_a_generator():
    samples, _ = mix_sensors()
    outputs = concatenate_all(bss.separate(list(split_rows(samples, 5000)), fixed=True))
    np.testing.assert_allclose(outputs, bss.Separator().fit_transform(samples), atol=1e-9)
    with pytest.raises(bss.InputError, match="fitted separator"):
        next(bss.separate(split_rows(samples), fixed=True))


@pytest.mark.parametrize("fixed", [False, True])
def test_remove_sources_subtracts_one_source_and_keeps_timestamps(fixed):
    samples, sources = mix_sensors()
    model = bss.Separator().fit(samples[:10_000])
    index = np.abs(model.components_ @ MIXING[:, 2]).argmax()
    times = np.arange(len(samples))[:, None] / 250
    blocks = (
        bss.Block(samples[start : start + 900], 50 + start, carried=times[start : start + 900])
        for start in range(0, len(samples), 900)
    )
    outputs = list(
        bss.remove_sources(blocks, index, state=model, fixed=fixed, channel_names=[*"xyz"])
    )
    assert (outputs[1].start, outputs[1].channel_names) == (950, ("x", "y", "z"))
    np.testing.assert_array_equal(np.concatenate([block.carried for block in outputs]), times)
    artifact = np.outer(sources[:, 2], MIXING[:, 2])
    assert (concatenate_all(outputs) - (samples - artifact)).std() < 0.03 * artifact.std()


def test_remove_sources_is_causal_and_dropping_nothing_returns_the_input():
    samples, _ = mix_sensors()
    changed = np.vstack([samples[:5000], 3 * samples[5000:]])
    first, second = (concatenate_all(bss.remove_sources([x], [0])) for x in (samples, changed))
    np.testing.assert_array_equal(first[:5000], second[:5000])
    np.testing.assert_array_equal(concatenate_all(bss.remove_sources([samples], [])), samples)


def test_remove_sources_subtracts_a_talker_from_a_stream():
    mixture, images = simulate_talkers()
    outputs = bss.remove_sources(split_rows(mixture, 1600), drop=0, samplerate=SAMPLERATE)
    remaining_talker = np.abs(images[: 2 * SAMPLERATE]).sum(axis=0).argmin()
    assert si_sdr(images[LATE, [remaining_talker]], concatenate_all(outputs)[LATE, :1]) > 12


@pytest.mark.parametrize(
    ("drop", "message"), [([3], "from 0 to 2"), ("blinks", "artifacts.remove")]
)
def test_remove_sources_rejects_invalid_indices(drop, message):
    with pytest.raises(bss.InputError, match=message):
        next(bss.remove_sources([mix_sensors()[0]], drop))


def test_range_of_a_file_is_analyzed_and_keeps_the_file_time_base(tmp_path):
    mixture, images = simulate_talkers(3, 12)
    start, stop = 5 * SAMPLERATE, 5 * SAMPLERATE + len(mixture)
    padded = np.pad(mixture, ((start, SAMPLERATE), (0, 0)))
    bss.write(tmp_path / "talk.wav", padded, samplerate=SAMPLERATE)
    separation, reports = bss.Separation(), []
    recording = bss.read(tmp_path / "talk.wav", start=start, stop=stop)
    outputs = list(bss.separate(recording, state=separation, progress=lambda *r: reports.append(r)))
    assert (outputs[0].start, outputs[-1].start + len(outputs[-1])) == (start, stop)
    assert si_sdr(images, concatenate_all(outputs)).min() > 12
    turn_starts = sorted(turn.start for turn in separation.separator.take_turns())
    assert turn_starts[0] == pytest.approx(5 + conversation(3, 12)[1][0][1], abs=0.3)
    for pass_name in "Analyzing", "Separating":
        assert (pass_name, len(mixture), len(mixture)) in reports


def list_open_files(directory):
    return [file.path for file in psutil.Process().open_files() if str(directory) in file.path]


GENERATORS = {
    "separate": bss.separate,
    "remove_sources": lambda blocks: bss.remove_sources(blocks, [0]),
    "stages": lambda blocks: bss.refine(bss.whiten(bss.covariance(blocks))),
    "artifacts": lambda blocks: artifacts.remove(blocks, "mains"),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_closing_a_generator_releases_its_file_and_threads(name, tmp_path):
    bss.write(tmp_path / "mix.wav", np.tile(mix_sensors()[0] / 20, (30, 1)), samplerate=1000)
    thread_count = threading.active_count()
    with GENERATORS[name](bss.read(tmp_path / "mix.wav", block_size=4000)) as blocks:
        next(blocks)
        assert list_open_files(tmp_path)
    for thread in threading.enumerate():
        if thread.name.startswith("artifact-detection"):  # It ends with its current detection.
            thread.join(timeout=60)
    assert (list_open_files(tmp_path), threading.active_count()) == ([], thread_count)
    assert list(blocks) == []


async def yield_blocks(samples, events=None):
    try:
        for block in split_rows(samples, 3000):
            await asyncio.sleep(0)
            yield block
        if events is not None:
            await asyncio.Event().wait()
    finally:
        if events is not None:
            events.append("source closed")


@pytest.mark.parametrize("is_async_source", [True, False])
def test_separate_async_equals_separate_and_runs_off_the_event_loop(is_async_source, monkeypatch):
    samples, _ = mix_sensors()
    expected, threads = concatenate_all(bss.separate(split_rows(samples, 3000))), set()
    process = bss.Separator.process
    monkeypatch.setattr(
        bss.Separator, "process", lambda *a: threads.add(threading.get_ident()) or process(*a)
    )

    async def collect_blocks():
        source = yield_blocks(samples) if is_async_source else split_rows(samples, 3000)
        return [block async for block in bss.separate_async(source)]

    np.testing.assert_array_equal(concatenate_all(asyncio.run(collect_blocks())), expected)
    assert len(threads) == 1 and threading.get_ident() not in threads


@pytest.mark.parametrize("block_count", [2, 10])
def test_cancelling_separate_async_closes_the_source_and_keeps_the_state(block_count):
    samples, _ = mix_sensors()
    separator, events, thread_count = bss.Separator(), [], threading.active_count()

    async def consume_blocks(reached):
        async with bss.separate_async(yield_blocks(samples, events), state=separator) as blocks:
            async for block in blocks:
                if block.start == 3000 * (block_count - 1):
                    reached.set()

    async def cancel_consumer():
        task = asyncio.create_task(consume_blocks(reached := asyncio.Event()))
        await reached.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert (events, threading.active_count()) == (["source closed"], thread_count)

    asyncio.run(cancel_consumer())
    seen_count = separator.n_samples_seen_
    assert seen_count % 3000 == 0 and seen_count >= 3000 * block_count
    expected = bss.Separator().partial_fit(samples[:seen_count]).process(samples)
    np.testing.assert_allclose(separator.process(samples), expected, atol=1e-9)


def test_async_source_given_to_separate_names_separate_async():
    with pytest.raises(bss.InputError, match="separate_async"):
        bss.separate(yield_blocks(mix_sensors()[0]))
