"""The scenes from which the room models in fixtures/v2 were learned."""

import numpy as np

from streambss.room.simulate import simulate_room
from streambss.synthetic import conversation

SAMPLERATE = 8000
# Scene name: (talker count, microphone count).
ROOM_SCENES = {"room-fit": (3, 2), "room-stream": (2, 3), "room-close": (2, 2)}


def simulate_scene(name, speech_seed):
    """Return the mixture and each talker's image. Only the speech depends on `speech_seed`."""
    talker_count, microphone_count = ROOM_SCENES[name]
    speech, _ = conversation(talker_count, 24, SAMPLERATE, speech_seed)
    mixture, images = simulate_room(speech, SAMPLERATE, microphones=microphone_count)
    if name == "room-close":
        images = 8 * speech * images.std() / speech.std()
        mixture = mixture + images
    noise = np.random.default_rng(speech_seed).normal(size=mixture.shape)
    return mixture + 1e-3 * mixture.std() * noise, images
