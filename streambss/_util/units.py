"""Conversion between the physical units that recordings declare."""

from collections.abc import Sequence

from streambss.errors import InputError

# Keys are case-folded, because recorders write "uV", "uv" and "UV" alike. Folding also maps the
# micro sign to the Greek letter.
PREFIX_SCALES = {
    "": 1.0,
    **dict.fromkeys(("m", "milli"), 1e-3),
    **dict.fromkeys(("u", "\N{GREEK SMALL LETTER MU}", "micro"), 1e-6),
    **dict.fromkeys(("n", "nano"), 1e-9),
    **dict.fromkeys(("p", "pico"), 1e-12),
    **dict.fromkeys(("f", "femto"), 1e-15),
}
# The SI unit of each unprefixed unit, and the value of the latter in the former.
BASE_UNITS = {
    **dict.fromkeys(("v", "volt", "volts"), ("V", 1.0)),
    **dict.fromkeys(("t", "tesla"), ("T", 1.0)),
    **dict.fromkeys(("m/s2", "m/s^2", "m/s²"), ("m/s²", 1.0)),
    "t/m": ("T/m", 1.0),
    "t/cm": ("T/m", 100.0),
    "v/m²": ("V/m²", 1.0),
    "a": ("A", 1.0),
    "mol": ("mol", 1.0),
    "g": ("m/s²", 9.80665),
}
UNITS = {
    prefix + name: (si_unit, prefix_scale * scale)
    for prefix, prefix_scale in PREFIX_SCALES.items()
    for name, (si_unit, scale) in BASE_UNITS.items()
} | {"pa": ("Pa", 1.0), "kpa": ("Pa", 1e3), "mmhg": ("Pa", 133.322387415)}


def get_si_unit(unit: str) -> tuple[str, float]:
    """Return the SI unit of `unit` and the factor that converts to it, or ("", 1.0) if unknown."""
    return UNITS.get(unit.strip().casefold(), ("", 1.0))


def compute_conversion_factor(source_unit: str, target_unit: str) -> float | None:
    """Return the factor that converts values in `source_unit` to `target_unit`.

    Return None if either unit is empty or not recognised, and raise an `InputError` if they
    measure different quantities.
    """
    source_si_unit, source_scale = get_si_unit(source_unit)
    target_si_unit, target_scale = get_si_unit(target_unit)
    if not source_si_unit or not target_si_unit:
        return None
    if source_si_unit != target_si_unit:
        raise InputError(f"values in {source_unit} cannot be converted to {target_unit}")
    return source_scale / target_scale


def compute_conversion_factors(
    source_units: Sequence[str], target_units: Sequence[str]
) -> list[float]:
    """Return a factor for each of `target_units`. It is 1 where either unit is unknown."""
    if len(source_units) != len(target_units):
        return [1.0] * len(target_units)
    pairs = zip(source_units, target_units, strict=True)
    return [compute_conversion_factor(*pair) or 1.0 for pair in pairs]
