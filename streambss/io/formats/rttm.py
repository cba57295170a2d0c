"""Speaker turns in the RTTM format of NIST's Rich Transcription evaluations."""

from collections.abc import Iterable

#: A speaker turn: the track index, and the start and end times in seconds.
SpeakerTurn = tuple[int, float, float]


def format_rttm(name: str, turns: Iterable[SpeakerTurn], voices: set[int]) -> str:
    """Return one RTTM line for each turn of the tracks in `voices`.

    Fields are separated by spaces, so spaces and control characters in `name` become underscores.
    """
    name = "".join(char if char.isprintable() and char != " " else "_" for char in name)
    return "".join(
        f"SPEAKER {name} 1 {start:.3f} {end - start:.3f} <NA> <NA> talker{track + 1} <NA> <NA>\n"
        for track, start, end in sorted(turns, key=lambda turn: turn[1])
        if track in voices
    )
