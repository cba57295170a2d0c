"""Writers for the formats that streambss only reads."""

import struct

import numpy as np


def save_mat73(path, variables):
    """Write `variables` as MATLAB does with -v7.3: HDF5 behind a header, with transposed arrays."""
    import h5py

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            if isinstance(value, list):
                texts = [np.array([*map(ord, text)], "u2")[:, None] for text in value]
                cells = [
                    file.create_dataset(f"#refs#/{index}", data=text).ref
                    for index, text in enumerate(texts)
                ]
                file.create_dataset(name.replace(".", "/"), data=[cells], dtype=h5py.ref_dtype)
            else:
                file.create_dataset(
                    name.replace(".", "/"), data=np.atleast_2d(value).T, compression="gzip"
                )
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def save_xdf(path, streams):
    """Write streams given as (name, sample rate, timestamps, float32 samples, channels' XML)."""

    def pack_chunk(tag, stream_id, content):
        return struct.pack("<BQHI", 8, len(content) + 6, tag, stream_id) + content

    with path.open("wb") as file:
        file.write(b"XDF:")
        for stream_id, (name, samplerate, times, samples, channels) in enumerate(streams, 1):
            header = (
                f"<info><name>{name}</name><type>EEG</type>"
                f"<channel_count>{samples.shape[1]}</channel_count>"
                f"<nominal_srate>{samplerate}</nominal_srate><channel_format>float32</channel_format>"
                f"<desc><channels>{channels}</channels></desc></info>"
            )
            file.write(pack_chunk(2, stream_id, header.encode()))
            rows = np.empty(
                len(times), [("size", "u1"), ("time", "<f8"), ("values", "<f4", samples.shape[1:])]
            )
            rows["size"], rows["time"], rows["values"] = 8, times, samples
            for chunk in np.array_split(rows, -(-len(rows) // 500)):
                file.write(
                    pack_chunk(3, stream_id, struct.pack("<BI", 4, len(chunk)) + chunk.tobytes())
                )
    return path
