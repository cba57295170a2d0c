"""Separation of convolutive mixtures: talkers in a room. docs/rooms.md defines the terms.

`separator.RoomSeparator` is the interface. `spatial_model` learns the room, by way of `onsets`,
`counting` and `tracks`, and `wiener_separator` applies what it has learned.

Conventions of this package:

- A *source* is a spatial source: a position from which sound originates. A talker who moves is
  several sources on one track.
- A *source id* indexes the arrays of length `counting.MAX_SOURCES`, and is reused once its source
  is removed. An axis named "sources" covers only the ids in use, in ascending order.
- A *long frame* lasts 256 ms and a *short frame* 32 ms. Times of onsets are short frame indices.
- Frequency bins are grouped in tiles, and matrices are packed, as `hermitian` describes.
- In kernels, ``t`` indexes frames, ``k`` sources, ``b`` tiles, ``p`` subtiles, ``f`` bins, and
  ``i`` and ``j`` microphones.
"""
