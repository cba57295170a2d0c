"""The promises, as one suite that every stage passes."""

import pickle
import warnings
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streambss as bss
from benchmarks import scenes
from streambss.block import Origin
from streambss.metrics import si_sdr

pytestmark = pytest.mark.filterwarnings("ignore::streambss.SeparationWarning")

CHAINS = {
    "covariance": bss.covariance,
    "forgetting": lambda blocks: bss.covariance(blocks, half_life=3000),
    "whiten": lambda blocks: bss.whiten(bss.covariance(blocks)),
    "project": lambda blocks: bss.project(bss.covariance(blocks), n_sources=2),
    "refine": lambda blocks: bss.refine(bss.whiten(bss.covariance(blocks))),
    "linf": lambda blocks: bss.refine(bss.whiten(bss.covariance(blocks)), contrast="linf"),
    "infomax": lambda blocks: bss.refine(bss.whiten(bss.covariance(blocks)), contrast="infomax"),
    "refine alone": bss.refine,
    "separate": bss.separate,
}
ALL_CHAINS = {**CHAINS, "lookahead": lambda blocks: bss.separate(blocks, lookahead=6000)}
STATES = [bss.Covariance, bss.Whitener, bss.Refiner, bss.Separator]
RNG = np.random.default_rng(0)
SOURCES = scenes.sources(RNG, ["uniform", "laplace", "uniform"], 20_000)
MIXTURE, MATRIX = scenes.mix_sources(RNG, SOURCES, 40)


def run_chain(chain, blocks):
    return np.concatenate([block.data for block in ALL_CHAINS[chain](blocks)])


@pytest.mark.parametrize("chain", ALL_CHAINS)
@given(cuts=st.lists(st.integers(0, len(MIXTURE)) | st.integers(60, 70), max_size=12))
def test_chunking_does_not_matter(chain, cuts):
    pieces = np.split(MIXTURE, sorted(cuts))
    np.testing.assert_allclose(run_chain(chain, pieces), run_chain(chain, [MIXTURE]), atol=1e-9)


@pytest.mark.parametrize("chain", CHAINS)
def test_blocks_of_one_sample(chain):
    single = run_chain(chain, scenes.iter_chunks(MIXTURE[:700], 1))
    np.testing.assert_allclose(single, run_chain(chain, [MIXTURE[:700]]), atol=1e-9)


@pytest.mark.parametrize("chain", CHAINS)
def test_output_is_causal_and_numbered(chain):
    blocks = list(CHAINS[chain](scenes.iter_chunks(MIXTURE, 3000)))
    assert [(b.start, len(b)) for b in blocks[-2:]] == [(15_000, 3000), (18_000, 2000)]
    changed = np.vstack([MIXTURE[:5000], 3 * MIXTURE[5000:]])
    np.testing.assert_array_equal(
        run_chain(chain, [changed])[:5000], run_chain(chain, [MIXTURE])[:5000]
    )


@pytest.mark.parametrize("chain", CHAINS)
def test_block_carries_the_matrix_from_the_input(chain):
    *_, before, last = CHAINS[chain]([MIXTURE[:-1], MIXTURE[-1:]])
    expected = (MIXTURE[-1:] - before.mean) @ before.unmixing.T
    np.testing.assert_allclose(np.asarray(last), expected, atol=1e-12)


@pytest.mark.parametrize("chain", ["whiten", "refine", "infomax", "separate", "lookahead"])
@given(
    powers=st.lists(st.integers(-12, 12), min_size=3, max_size=3),
    offset=st.sampled_from([0, 1, -1e3, 1e6]),
)
def test_units_do_not_matter(chain, powers, offset):
    converted = (MIXTURE + offset) * 10.0 ** np.array(powers)
    actual, expected = run_chain(chain, [converted])[5000:], run_chain(chain, [MIXTURE])[5000:]
    if chain == "lookahead":  # As in `fit`, the order is by strength, which depends on the units.
        actual = actual[:, (expected.T @ actual).argmax(axis=1)]
    np.testing.assert_allclose(actual, expected, atol=0.02)


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.uint8, np.float32])
def test_any_dtype_gives_the_same_sources(dtype):
    top = 1 if dtype == np.float32 else np.iinfo(dtype).max
    bottom = 0 if dtype == np.float32 else np.iinfo(dtype).min
    unit = (MIXTURE - MIXTURE.min()) / np.ptp(MIXTURE)
    samples = (bottom + unit * (top - bottom)).astype(dtype)
    found = bss.Separator().process(samples)
    assert found.dtype == (np.float32 if dtype == np.float32 else np.float64)
    np.testing.assert_allclose(found, bss.Separator().process(samples.astype(float)), atol=1e-3)
    assert si_sdr(SOURCES[10_000:], found[10_000:]).min() > 25


@pytest.mark.parametrize("make", STATES)
def test_state_is_bounded_and_pickles(make):
    state = make()
    sizes = []
    for _ in range(3):
        for _ in range(8):
            state.process(MIXTURE)
        sizes.append(len(pickle.dumps(state)))
    # The history is full by then, and only the partial window varies.
    assert max(sizes) < min(sizes) + MIXTURE[:5000].nbytes
    twin = pickle.loads(pickle.dumps(state))
    np.testing.assert_array_equal(twin.process(MIXTURE), state.process(MIXTURE))


@pytest.mark.parametrize("chain", ALL_CHAINS)
def test_arrays_are_neither_changed_held_nor_reused(chain):
    def reused():
        buffer = np.empty((1000, 3))
        for block in scenes.iter_chunks(MIXTURE, 1000):
            buffer[:] = block
            yield buffer
            np.testing.assert_array_equal(buffer, block)

    np.testing.assert_allclose(run_chain(chain, reused()), run_chain(chain, [MIXTURE]), atol=1e-9)


@pytest.mark.parametrize("chain", ALL_CHAINS)
def test_empty_stream_gives_nothing(chain):
    assert list(ALL_CHAINS[chain]([])) == []


@pytest.mark.parametrize("make", STATES)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_refused_block_leaves_the_state_as_it_was(make, value):
    state, bad = make(), MIXTURE[5000:].copy()
    state.process(MIXTURE[:5000])
    bad[9000, 2] = value
    with pytest.raises(bss.InputError, match="sample 14000, channel 2"):
        state.process(bad)
    np.testing.assert_allclose(
        state.process(MIXTURE[5000:]), make().process(MIXTURE)[5000:], atol=1e-9
    )


@pytest.mark.parametrize("chain", ALL_CHAINS)
def test_sensor_source_keeps_its_gaps_in_place(chain):
    samples = MIXTURE.copy()
    samples[::97, 1] = np.nan
    found = run_chain(chain, [bss.Block(samples, origin=Origin(gaps="keep"))])
    np.testing.assert_array_equal(np.isnan(found).T, [np.isnan(samples[:, 1])] * found.shape[1])


@pytest.mark.parametrize(
    "call",
    [
        lambda: bss.covariance([], half_life=0),
        lambda: bss.covariance([], gaps="drop"),
        lambda: bss.project([], n_sources=0),
        lambda: bss.project([], n_sources=2.5),
        lambda: bss.refine([], contrast="best"),
        lambda: bss.separate([], mixing="hall"),
        lambda: bss.separate([], lookahead=-1),
        lambda: bss.separate(MIXTURE),
        lambda: bss.separate("mix.wav"),
        lambda: bss.Separator(highpass=1),
    ],
)
def test_arguments_are_checked_at_the_call(call):
    with pytest.raises(bss.InputError):
        call()


def test_generators_and_separator_are_one_implementation():
    expected = bss.Separator().process(MIXTURE)
    np.testing.assert_array_equal(run_chain("refine", [MIXTURE]), expected)


@pytest.mark.parametrize("edit", ["copy", "mute", "scale in place"])
def test_generator_between_stages_may_change_any_one_block(edit):
    def edited(blocks):
        for number, block in enumerate(blocks):
            if number == 7 and edit == "scale in place":
                block.data *= 0.5
            elif number == 7:
                block = replace(block, data=block.data * (edit == "copy"))
            yield block

    samples, matrix = scenes.mix_sources(np.random.default_rng(1), np.tile(SOURCES, (5, 1)), 40)
    blocks = list(bss.refine(edited(bss.whiten(bss.covariance(scenes.iter_chunks(samples))))))
    assert blocks[7].data.any() == (edit != "mute")
    assert bss.metrics.isi(blocks[-1].unmixing @ matrix) < -40


@pytest.mark.parametrize(
    "call",
    [
        lambda: bss.covariance([], half_life=500, state=bss.Covariance()),
        lambda: bss.project([], 2, state=bss.Whitener(3)),
        lambda: bss.refine([], "linf", state=bss.Refiner()),
        lambda: bss.refine(bss.whiten([]), state=bss.Refiner(before=bss.Whitener(2))),
        lambda: bss.refine(bss.project([], 2), state=bss.Separator().partial_fit(MIXTURE).refiner),
    ],
)
def test_no_setting_is_ignored_for_a_states_own(call):
    with pytest.raises(bss.InputError, match="would be ignored"):
        call()


def test_what_a_generator_learned_outlives_an_error():
    state = bss.Refiner()
    with pytest.raises(bss.InputError):
        list(bss.refine(bss.whiten([MIXTURE[:9000], [[np.nan] * 3]]), state=state))
    rest = next(bss.refine(bss.whiten([MIXTURE[9000:]]), state=state))
    np.testing.assert_allclose(rest.data, bss.Separator().process(MIXTURE)[9000:], atol=1e-9)


def test_clean_separation_raises_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(run_chain("separate", [MIXTURE])) == len(bss.Separator().fit_transform(MIXTURE))


@pytest.mark.parametrize("chain", CHAINS)
def test_output_blocks_keep_their_start_after_lost_samples(chain):
    blocks = [bss.Block(MIXTURE[start : start + 500], start) for start in (100, 600, 5000)]
    assert [block.start for block in CHAINS[chain](blocks)] == [100, 600, 5000]
