"""Learning in steps: its schedule, and the calls that can overlap an update."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from streambss.errors import InputError
from streambss.room.scheduling import StepScheduler
from streambss.room.separator import RoomSeparator
from tests.support.rooms import SAMPLERATE

BLOCK_SAMPLES = SAMPLERATE // 100


@pytest.mark.parametrize("run_ahead_index", [0, 2, 3, None])
def test_running_ahead_does_not_move_the_end(run_ahead_index):
    done = []

    def append_numbers():
        for number in range(3):
            done.append(number)
            yield

    scheduler = StepScheduler()
    scheduler.start_steps(append_numbers())
    for index in range(4):
        if index == run_ahead_index:
            scheduler.run_ahead()
            assert done == [0, 1, 2]
        assert scheduler.is_running
        scheduler.run_step()
    assert not scheduler.is_running
    assert done == [0, 1, 2]


def test_block_of_10_ms_runs_at_most_two_steps(array_scene, monkeypatch):
    room, step_counts = RoomSeparator(SAMPLERATE, low_delay=True), []
    run_step = StepScheduler.run_step

    def count_step(scheduler):
        step_counts[-1] += 1
        run_step(scheduler)

    room.allocate_state(4)
    monkeypatch.setattr(StepScheduler, "run_step", count_step)
    monkeypatch.setattr(StepScheduler, "finish_steps", lambda _: pytest.fail("an update overran"))
    for block in array_scene[0].reshape(-1, BLOCK_SAMPLES, 4):
        step_counts.append(0)
        room.process(block)
    assert max(step_counts) == 2
    assert room.n_sources_ == 2


@pytest.mark.parametrize("interruption", ["get_state", "deepcopy", "save", "diagnostics"])
def test_reading_during_an_update_does_not_change_the_output(stereo_scene, interruption, tmp_path):
    blocks = np.split(stereo_scene[0][: 3 * SAMPLERATE], 48)
    undisturbed, room = RoomSeparator(SAMPLERATE), RoomSeparator(SAMPLERATE)
    for block in blocks:
        np.testing.assert_array_equal(room.process(block), undisturbed.process(block))
        match interruption:
            case "get_state":
                state, room = room.get_state(), RoomSeparator(SAMPLERATE)
                room.allocate_state(2)
                room.set_state(state)
            case "deepcopy":
                room = copy.deepcopy(room)
            case "save":
                room.save(tmp_path / "room.npz")
                assert RoomSeparator.load(tmp_path / "room.npz").n_sources_ == room.n_sources_
            case "diagnostics":
                assert len(room.diagnostics_) == 2
                assert len(room.talkers_) <= 2


def test_concurrent_call_raises_and_changes_nothing(short_mixture, tmp_path):
    room, (head, tail) = RoomSeparator(SAMPLERATE), np.split(short_mixture, 2)

    def call_from_another_thread():
        yield head
        with ThreadPoolExecutor(1) as executor:
            for method, *arguments in [
                (room.process, tail),
                (room.partial_fit, tail),
                (room.apply, tail),
                (room.save, tmp_path / "room.npz"),
                (room.flush,),
                (room.rewind,),
            ]:
                with pytest.raises(InputError, match="in use by another call"):
                    executor.submit(method, *arguments).result(timeout=30)
        yield tail

    room.fit_blocks(call_from_another_thread())
    expected = RoomSeparator(SAMPLERATE).fit_blocks([head, tail]).process(head)
    with ThreadPoolExecutor(1) as executor:
        np.testing.assert_array_equal(executor.submit(room.process, head).result(), expected)


def test_constructor_loads_every_kernel():
    script = """
import streambss as bss
from streambss._kernels.jit import measure_compile_time
from streambss.room.simulate import simulate_room
from streambss.synthetic import voices

mixture = simulate_room(voices(2, 4), 16_000, microphones=3)[0]
room = bss.RoomSeparator(16_000, low_delay=True)
with measure_compile_time() as seconds:
    room.process(mixture)
print(room.n_sources_, len(seconds))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["2", "0"]
