"""Synthetic tables that imitate the exports of recorders and their software.

Each `make_*_export` function returns a file's name and text, and what a reader should find in it.
"""

from typing import NamedTuple

import numpy as np
from scipy import signal

ROW_COUNT = 3000
# A small, well-formed table, from which tests derive other dialects.
CSV_VALUES = np.random.default_rng(2).normal(size=(30, 2)).round(4)
CSV_TIMES = [f"{index / 250:.3f}" for index in range(30)]
CSV_ROWS = "".join(
    f"{time},{left},{right}\n" for time, (left, right) in zip(CSV_TIMES, CSV_VALUES, strict=True)
)
CLEAN_CSV = "time,left,right\n" + CSV_ROWS


class Export(NamedTuple):
    name: str
    text: str
    values: np.ndarray
    samplerate: float | None
    names: list[str] | None


def save_table(directory, text, name="in.csv"):
    (directory / name).write_bytes(text.encode())
    return directory / name


def make_eeg_signals(rng, count, samplerate=250):
    """Return an EEG-like mixture of shape (ROW_COUNT, count), rounded to two decimals."""
    time = np.arange(ROW_COUNT) / samplerate
    sources = signal.lfilter([1], [1, -0.9], rng.laplace(size=(ROW_COUNT, count)), axis=0)
    sources[:, 0] = 4 * np.sin(2 * np.pi * 10.3 * time)
    return (10 * sources @ rng.normal(size=(count, count))).round(2)


def make_held_values(rng, hold_length, count=1):
    """Return `count` columns of noise in which each value is held for `hold_length` rows."""
    values = rng.normal(size=(ROW_COUNT // hold_length + 1, count))
    return np.repeat(values, hold_length, axis=0)[:ROW_COUNT].round(3)


def make_event_codes(rng):
    return rng.integers(1, 5, ROW_COUNT) * (rng.random(ROW_COUNT) < 0.004)


def make_packet_times(rng, samplerate, packet_size):
    """Return the Unix times of samples that are timestamped when their packet arrives."""
    arrivals = np.arange(1, ROW_COUNT // packet_size + 2) * packet_size / samplerate
    arrivals += rng.uniform(0, 0.5 * packet_size / samplerate, len(arrivals))
    return (
        1.7e9
        + np.repeat(arrivals, packet_size)[:ROW_COUNT]
        + 1e-5 * (np.arange(ROW_COUNT) % packet_size)
    )


def format_times_of_day(seconds):
    return [
        f"{time // 3600 % 24:02.0f}:{time // 60 % 60:02.0f}:{time % 60:06.3f}"
        for time in seconds.round(3)
    ]


def format_lines(*columns, delimiter=",", end="\n"):
    rows = zip(*(np.broadcast_to(column, ROW_COUNT).tolist() for column in columns), strict=True)
    return [delimiter.join(map(str, row)) + end for row in rows]


def make_numbered_names(stem, count, first=1):
    return [f"{stem}{index + first}" for index in range(count)]


def make_eeg_board_export(rng):
    """A saturated electrode, a zero-stuffed accelerometer, I/O pins, and two clocks."""
    values = make_eeg_signals(rng, 8) + 30_000
    times = make_packet_times(rng, 250, 120)
    values[:, 7] = -187_500.02
    motion = make_held_values(rng, 1, 3) * (np.arange(ROW_COUNT) % 10 == 7)[:, None]
    names = make_numbered_names("EXG Channel ", 8, 0)
    column_names = [
        "Sample Index",
        *names,
        *make_numbered_names("Accel Channel ", 3, 0),
        "Other",
        "Other",
    ]
    column_names += ["Analog Channel 0", "Timestamp", "Other", "Timestamp (Formatted)"]
    columns = [
        np.arange(ROW_COUNT) % 256.0,
        *values.T,
        *motion.T,
        192.0,
        (motion[:, 0] * 99).round(),
        0.0,
    ]
    columns += [
        [f"{time:.6f}" for time in times],
        make_event_codes(rng),
        [f"2023-11-14 {time}" for time in format_times_of_day(times)],
    ]
    text = (
        "%Raw Data\n%Number of channels = 8\n%Sample Rate = 250 Hz\n"
        + ", ".join(column_names)
        + "\n"
    )
    return Export(
        "a.txt", text + "".join(format_lines(*columns, delimiter=", ")), values, 250, names
    )


def make_unnamed_board_export(rng):
    """No column names, a counter with a step of 2, and lost packets."""
    values = make_eeg_signals(rng, 4, 125)
    counter = 2 * np.cumsum(1 + (rng.random(ROW_COUNT) < 0.002)) % 256
    columns = [
        counter,
        *values.T,
        *make_held_values(rng, 5, 3).T,
        192,
        0,
        0,
        make_packet_times(rng, 125, 6),
        make_event_codes(rng),
    ]
    text = format_lines(
        *([f"{value:.6f}" for value in np.broadcast_to(column, ROW_COUNT)] for column in columns),
        delimiter="\t",
    )
    return Export("a.csv", "".join(text), values, 125, None)


def make_json_header_export(rng):
    values = np.rint(make_eeg_signals(rng, 3) / 4 + 512)
    names = make_numbered_names("A", 3)
    columns = ", ".join(f'"{name}"' for name in ["nSeq", "I1", "I2", "O1", *names])
    preamble = '# Text File\n# {"20:16": {"label": ["A1", "A2", "A3"], "sampling rate": 1000, '
    preamble += (
        f'"column": [{columns}], "resolution": [4, 1, 1, 1, 10, 10, 10]}}}}\n# EndOfHeader\n'
    )
    pins = [np.arange(ROW_COUNT) // 700 % 2, rng.integers(0, 2, ROW_COUNT), 0]
    text = format_lines(
        np.arange(ROW_COUNT) % 16, *pins, *values.T.astype(int), delimiter="\t", end="\t\r\n"
    )
    return Export("a.txt", preamble + "".join(text), values, 1000, names)


def make_headset_export(rng):
    """Sparse low-rate columns, contact quality, and a title line with many commas."""
    values = make_eeg_signals(rng, 5, 128) + 4200
    names = [f"EEG.{n}" for n in ("AF3", "T7", "Pz", "T8", "AF4")]
    row_indices = np.arange(ROW_COUNT)
    times = 1.6e9 + np.arange(ROW_COUNT) / 128
    column_names = ["Timestamp", "OriginalTimestamp", "EEG.Counter", "EEG.Interpolated", *names]
    column_names += [
        "EEG.RawCq",
        "EEG.Battery",
        "MarkerValueInt",
        "CQ.AF3",
        "MOT.Q0",
        "POW.AF3.Theta",
    ]
    columns = [
        times,
        times + rng.normal(0, 0.01, ROW_COUNT),
        row_indices % 128,
        row_indices % 900 == 5,
        *values.T,
    ]
    columns[3] = columns[3].astype(int)
    columns += [
        np.rint(make_held_values(rng, 8)[:, 0] * 99 + 500),
        4,
        np.where(row_indices % 777, "", "21"),
    ]
    columns += [
        4 - row_indices // 1100,
        *(
            np.where(row_indices % n, "", make_held_values(rng, 1)[:, 0].astype(str))
            for n in (2, 16)
        ),
    ]
    title = "title:a, start timestamp:1600000000.0, type:X, sampling rate:eeg_128;mot_64, n:3000\n"
    return Export(
        "a.csv",
        title + ",".join(column_names) + "\n" + "".join(format_lines(*columns)),
        values,
        128,
        names,
    )


def make_labels_in_title_export(rng):
    """A clock split over two columns, and the column names in one cell of the title line."""
    values = make_eeg_signals(rng, 3, 128)
    names = ["F3", "F4", "O1"]
    millis = np.arange(ROW_COUNT) * 1000 // 128
    preamble = "title:a, sampling:128, labels:COUNTER F3 F4 O1 MARKER STAMP_s STAMP_ms, chan:7\n"
    text = format_lines(
        np.arange(ROW_COUNT) % 129,
        *values.T,
        make_event_codes(rng),
        millis // 1000,
        millis % 1000,
        delimiter=", ",
    )
    return Export("a.csv", preamble + "".join(text), values, 128, names)


def make_headband_export(rng):
    """Sample-and-hold band powers, event rows from the start, and a clock passing midnight."""
    values = make_eeg_signals(rng, 4, 256) + 800
    names = [f"RAW_{n}" for n in ("TP9", "AF7", "AF8", "TP10")]
    times = make_packet_times(rng, 256, 12)
    timestamps = [f"2024-03-01 {time}" for time in format_times_of_day(times - times[0] + 86_395)]
    column_names = [
        "TimeStamp",
        *make_numbered_names("Band_", 10),
        *names,
        "Acc_X",
        "Gyro_X",
        "On",
        "Battery",
    ]
    bands = make_held_values(rng, 26, 10) + make_held_values(rng, 26)
    rows = format_lines(
        timestamps,
        *bands.T,
        *values.T,
        *make_held_values(rng, 5, 2).T,
        1,
        85.0 - np.arange(ROW_COUNT) // 2000,
    )
    for index in (2500, 900, 3, 1, 0):
        rows.insert(index, f"{timestamps[index]}{',' * len(column_names)}/event/blink\n")
    return Export(
        "a.csv", ",".join([*column_names, "Elements\n"]) + "".join(rows), values, 256, names
    )


def make_oscilloscope_export(rng):
    values = make_eeg_signals(rng, 2)
    names = make_numbered_names("CH", 2)
    preamble = "Model,Scope\nFirmware Version,1.25\n\nPoint Format,Y,\nHorizontal Scale,0.001,\n"
    preamble += "Record Length,3000,\nProbe Attenuation,10,10\nVertical Scale,0.5,2\n,,\nLabel,,\n"
    times = [f"{time:.4e}" for time in np.arange(-1500, 1500) * 4e-6]
    return Export(
        "a.csv",
        preamble + "TIME,CH1,CH2\n" + "".join(format_lines(times, *values.T)),
        values,
        250_000,
        names,
    )


def make_settings_columns_export(rng):
    values = make_eeg_signals(rng, 2)
    settings_columns = np.full((2, ROW_COUNT), "", object)
    settings = [
        ("Record Length", 3e3),
        ("Sample Interval", 4e-6),
        ("Trigger Point", 1.5e3),
        ("", ""),
    ]
    settings += [("Source", "CH1"), ("Vertical Units", "V"), ("Vertical Scale", 2.0), ("Pt", "Y")]
    settings_columns[:, : len(settings)] = np.array(settings, object).T
    times = [f"{time:17.12f}" for time in np.arange(-1500, 1500) * 4e-6]
    text = format_lines(
        *settings_columns,
        "",
        times,
        values[:, 0],
        "",
        *settings_columns,
        "",
        times,
        values[:, 1],
        end=",\r\n",
    )
    return Export("a.CSV", "".join(text), values, 250_000, None)


def make_numeric_names_export(rng):
    values = make_eeg_signals(rng, 2)
    text = format_lines(
        *(
            [f"{value:+.5E}" for value in column]
            for column in (np.arange(ROW_COUNT) / 2000, *values.T)
        )
    )
    return Export(
        "a.csv", "x-axis,1,2\nsecond,Volt,Volt\n" + "".join(text), values, 2000, ["1", "2"]
    )


def make_logger_export(rng, has_times=True, segment_count=1, decimal="."):
    """Settings for each channel above the names, and a last column for comments."""
    values = make_eeg_signals(rng, 3)
    names = ["Untitled", "Untitled 1", "Untitled 2"]
    preamble = "Measurement\t\nWriter_Version\t2\nSeparator\tTab\nTime\t10:45:47.03\n***End***\t\n"
    settings = {"Samples": 1000, "Date": "2016/08/23", "Y_Unit_Label": "Volts", "X0": "0.0E+0"}
    settings |= {"X_Dimension": "Time", "Delta_X": "0.001000"}
    segment_header = "\t\nChannels\t3\t\t\t\n" + "".join(
        key + f"\t{value}" * 3 + "\t\n" for key, value in settings.items()
    )
    segment_header += "***End***\t\t\t\t\nX_Value\t" + "\t".join(names) + "\tComment\n"
    times = [f"{key / 1000:.6f}" for key in range(ROW_COUNT)] if has_times else ""
    rows = format_lines(
        times, *([f"{value:.6f}" for value in column] for column in values.T), delimiter="\t"
    )
    rows[5] = rows[5].replace("\n", "\tvalve open\n")
    text = preamble + "".join(
        segment_header + "".join(segment) for segment in np.split(np.array(rows), segment_count)
    )
    return Export("a.lvm", text.replace(".", decimal), values, 1000, names)


def make_segmented_logger_export(rng):
    return make_logger_export(rng, segment_count=3, decimal=",")


def make_untimed_logger_export(rng):
    return make_logger_export(rng, has_times=False, segment_count=3)


def make_wristband_export(rng):
    """The first two rows hold the start time and the sample rate, once for each column."""
    values = np.rint(make_eeg_signals(rng, 3))
    preamble = "1495437325.000000, 1495437325.000000, 1495437325.000000\n32.0, 32.0, 32.0\n"
    return Export(
        "a.csv", preamble + "".join(format_lines(*values.T.astype(int))), values, None, None
    )


def make_serial_port_export(rng):
    """Log messages among the samples, a clock with jitter, and a summary footer."""
    values = np.rint(make_eeg_signals(rng, 3) + 500)
    millis = 9000 + 5 * np.arange(ROW_COUNT) + rng.integers(0, 2, ROW_COUNT)
    rows = format_lines(millis, *values.T.astype(int), end="\r\n")
    rows[1500] = rows[1500].replace("\r", ",button,2\r")
    rows.insert(700, "MSG,12500,stimulus,left,3,4\r\n")
    rows.insert(3, "9015,calibrated\r\n")
    text = "Booting\r\nmillis,a0,a1,a2\r\n" + "".join(rows) + "Mean,500,501,499\r\nDone\r\n"
    return Export("a.txt", text, values, 200, make_numbered_names("a", 3, 0))


def make_late_sensor_export(rng):
    """One signal starts after most of the file."""
    values = make_eeg_signals(rng, 3)
    values[:2400, 1] = np.nan
    text = "".join(format_lines(1_700_000_000_000 + 4 * np.arange(ROW_COUNT), *values.T)).replace(
        "nan", ""
    )
    return Export("a.csv", "unix,a,b,c\n" + text, values, 250, list("abc"))


def make_late_last_sensor_export(rng):
    values = make_eeg_signals(rng, 3)
    values[:2400, 2] = np.nan
    text = "".join(format_lines(np.arange(ROW_COUNT) * 2.0, *values.T)).replace(",nan", "")
    return Export("a.csv", "Time,a,b,c\n(ms),(V),(V),(V)\n" + text, values, 500, list("abc"))


def make_numeric_preamble_export(rng):
    values = make_eeg_signals(rng, 3)
    text = format_lines(
        *(
            [f"{value:.3f}" for value in column]
            for column in (np.arange(ROW_COUNT) / 100, *values.T)
        ),
        delimiter=";",
    )
    preamble = "100;3;3000;1\nt;x;y;z\n;5000;2500;1000\n0;1;2;4\n"
    return Export("a.csv", preamble + "".join(text), values, 100, list("xyz"))


def make_tagged_rows_export(rng):
    """Interleaved rows of several sensors, each with a tag that identifies its sensor."""
    values = make_eeg_signals(rng, 3)
    times = (1.4e9 + np.arange(ROW_COUNT) / 220).round(6)
    rows = format_lines(times, "/eeg", *values.T, delimiter=", ")
    for index in reversed(range(0, ROW_COUNT, 5)):
        rows.insert(
            index, f"{times[index]}, " + ("/acc, 1.5, 2.5, 980\n" if index % 200 else "/batt, 90\n")
        )
    return Export("a.csv", "".join(rows), values, 220, None)


def make_clock_per_sensor_export(rng):
    """The slower sensor's columns end early, and an out-of-range sample is infinite."""
    values = make_eeg_signals(rng, 3)
    row_indices = np.arange(ROW_COUNT)
    slow_columns = [
        np.where(row_indices < 300, column.astype(str), "")
        for column in (row_indices / 200, values[:, 2])
    ]
    values[40, 1] = np.nan
    text = "".join(
        format_lines(
            row_indices / 2000, values[:, 0], row_indices / 2000, values[:, 1], *slow_columns
        )
    ).replace("nan", "-∞")
    return Export("a.csv", "X[s],a,X[s],b,X[s],c\n" + text, values[:, :2], 2000, ["a", "b"])


EXPORT_FACTORIES = [
    make_tagged_rows_export,
    make_clock_per_sensor_export,
    make_eeg_board_export,
    make_unnamed_board_export,
    make_json_header_export,
    make_headset_export,
    make_labels_in_title_export,
    make_headband_export,
    make_oscilloscope_export,
    make_settings_columns_export,
    make_numeric_names_export,
    make_logger_export,
    make_segmented_logger_export,
    make_untimed_logger_export,
    make_wristband_export,
    make_serial_port_export,
    make_late_sensor_export,
    make_late_last_sensor_export,
    make_numeric_preamble_export,
]
