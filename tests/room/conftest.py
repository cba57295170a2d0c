"""Scenes of two synthetic talkers. A scene is (mixture, images) of simultaneous speech."""

import pytest

from streambss.room.simulate import simulate_room
from streambss.synthetic import conversation, voices
from tests.support.rooms import SAMPLERATE, add_sensor_noise


@pytest.fixture(scope="package")
def dry_speech():
    return voices(2, 30)


@pytest.fixture(scope="package")
def stereo_scene(dry_speech):
    mixture, images = simulate_room(dry_speech[: 10 * SAMPLERATE], SAMPLERATE)
    return add_sensor_noise(mixture), images


@pytest.fixture(scope="package")
def array_scene(dry_speech):
    speech = dry_speech[: 10 * SAMPLERATE]
    mixture, images = simulate_room(speech, SAMPLERATE, microphones=4, rt60=0.3)
    return add_sensor_noise(mixture), images


@pytest.fixture(scope="package")
def short_mixture(stereo_scene):
    return stereo_scene[0][: 2 * SAMPLERATE]


@pytest.fixture(scope="package")
def conversation_mixture():
    return add_sensor_noise(simulate_room(conversation(2, 12)[0], SAMPLERATE, rt60=0.3)[0])
