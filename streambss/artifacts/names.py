"""The names of the artefact types. The command imports this module before numpy."""

from streambss.errors import InputError

NOUNS = {
    "blinks": "blinks",
    "eyes": "horizontal eye movements",
    "heart": "heartbeat",
    "mains": "mains hum",
    "muscle": "muscle bursts",
    "bad-channels": "bad channel to repair",
}
ARTIFACT_NAMES = tuple(NOUNS)
# The types that `inspect` labels when none is requested.
DEFAULT_NAMES = ("blinks", "heart", "mains")
LIKE_PREFIX = "like:"
# The name under which the sources that are removed by number are reported.
SOURCES_NAME = "sources"


def check_name(name: str) -> str:
    """Return `name`, or raise an `InputError` if it is not an artefact's name."""
    if name not in ARTIFACT_NAMES and not (name.startswith(LIKE_PREFIX) and name != LIKE_PREFIX):
        raise InputError(
            f"{name!r} is not an artefact; expected a source number or one of "
            f"{', '.join(ARTIFACT_NAMES)}, {LIKE_PREFIX}CHANNEL"
        )
    return name


def describe_missing_artifact(name: str) -> str:
    """Return the start of the sentence that reports an artefact as not detected."""
    subject = (
        f"no {NOUNS[name]}" if name in NOUNS else f"nothing like {name.removeprefix(LIKE_PREFIX)}"
    )
    return f"Found {subject}, so nothing was taken out for {name}"
