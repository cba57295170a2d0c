"""The synthetic voices and rooms that the tests and the demo use."""

import numpy as np
import pytest

from streambss.errors import InputError
from streambss.room.simulate import simulate_room
from streambss.synthetic import conversation, voices

RATE = 16_000


def test_the_simulated_room_has_the_requested_delays_and_decay():
    click = np.zeros((RATE, 2))
    click[0, 0] = 1
    mixture, images = simulate_room(click, RATE, spacing=0.2, rt60=0.3)
    np.testing.assert_allclose(images.sum(axis=1), mixture[:, 0])
    # The first source is at about 45 degrees towards the second microphone.
    first, second = np.abs(mixture[:80]).argmax(axis=0)
    assert first - second == pytest.approx(0.2 * np.cos(np.pi / 4) / 343 * RATE, abs=2)
    decay_db = 10 * np.log10(np.cumsum(mixture[::-1, 0] ** 2)[::-1] + 1e-300)
    assert 6 * (
        np.argmax(decay_db < decay_db[0] - 15) - np.argmax(decay_db < decay_db[0] - 5)
    ) / RATE == (pytest.approx(0.3, rel=0.3))
    with pytest.raises(InputError, match="rt60"):
        simulate_room(click, RATE, rt60=5)


def test_voices_are_seeded_independent_and_peaked():
    speech = voices(3, 5)
    np.testing.assert_array_equal(speech, voices(3, 5))
    np.testing.assert_allclose(np.cov(speech.T), np.eye(3), atol=0.05)
    assert (speech**4).mean(axis=0).min() > 4


def test_a_conversation_gives_everyone_turns_that_seldom_overlap():
    speech, turns = conversation(3, 30)
    assert {talker for talker, _, _ in turns} == {0, 1, 2}
    for talker, start, end in turns:
        assert speech[round(start * RATE) : round(end * RATE), talker].std() > 0.5
    assert ((speech != 0).sum(axis=1) > 1).mean() < 0.1
