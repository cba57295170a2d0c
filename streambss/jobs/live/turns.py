"""Writing each turn of a live run as soon as it has ended."""

import sys
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import astuple
from pathlib import Path
from typing import BinaryIO

from streambss.diagnostics import Talker
from streambss.errors import wrap_file_errors
from streambss.io.formats.rttm import format_rttm
from streambss.io.reader import PIPE_PATH
from streambss.room.turns import MAX_PENDING_TURNS, Turn


class LiveTurnWriter(ExitStack):
    """Appends RTTM lines to `path`, which may be "-". The file is opened at the first write.

    A turn waits until its track is known to be a voice, so a noise has none.
    """

    def __init__(self, path: Path, recording_name: str) -> None:
        super().__init__()
        self._path, self._recording_name = path, recording_name
        self._file: BinaryIO | None = sys.stdout.buffer if str(path) == PIPE_PATH else None
        self.pending_turns: deque[Turn] = deque(maxlen=MAX_PENDING_TURNS)

    def write_turns(self, talkers: Iterable[Talker]) -> None:
        """Write the pending turns of those `talkers` who are voices."""
        voice_tracks = {talker.track for talker in talkers if talker.voice}
        text = format_rttm(self._recording_name, map(astuple, self.pending_turns), voice_tracks)
        waiting = [turn for turn in self.pending_turns if turn.track not in voice_tracks]
        self.pending_turns.clear()
        self.pending_turns.extend(waiting)
        with wrap_file_errors(f"write {self._path}"):
            self._file = self._file or self.enter_context(self._path.open("wb"))
            self._file.write(text.encode(errors="replace"))
            self._file.flush()
