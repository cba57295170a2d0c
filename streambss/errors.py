"""The exceptions and warnings of streambss."""

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


class StreamBSSError(Exception):
    """Base class of every error that streambss raises for invalid input or a failed resource."""


class InputError(StreamBSSError, ValueError):
    """The samples or arguments are invalid."""


class NotFittedError(StreamBSSError, AttributeError):
    """A learned attribute was read before any samples were processed."""


class FileError(StreamBSSError, OSError):
    """A file cannot be read or written."""


class DeviceError(StreamBSSError, OSError):
    """An audio device or sensor stream is missing, unsuitable or disconnected."""


class MissingExtraError(StreamBSSError, ImportError):
    """An optional dependency is not installed."""


class SeparationWarning(UserWarning):
    """Some outputs cannot be separated from these samples."""


class InputWarning(UserWarning):
    """The input is usable but incomplete, such as a truncated file."""


def import_optional(module_name: str, extra: str) -> ModuleType:
    """Import `module_name`, or raise a `MissingExtraError` with the install command for `extra`."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        from importlib.metadata import requires

        # Name the packages themselves: that command works however streambss was installed.
        requirements = (line.partition(";") for line in requires("streambss") or ())
        packages = " ".join(
            f'"{name}"' for name, _, marker in requirements if extra in re.split(r"\W", marker)
        )
        raise MissingExtraError(
            f"this needs {module_name.partition('.')[0]}; run: pip install {packages} "
            f'(or in a clone of streambss: pip install ".[{extra}]")'
        ) from error


@contextmanager
def wrap_file_errors(action: str, *error_types: type[Exception]) -> Iterator[None]:
    """Re-raise `OSError` and `error_types` as a `FileError` that reads "cannot `action`: cause"."""
    wrapped_types: tuple[type[Exception], ...] = (OSError, *error_types)
    try:
        yield
    except StreamBSSError, BrokenPipeError:
        raise
    except wrapped_types as error:
        cause = getattr(error, "strerror", None) or getattr(error, "error_string", None) or error
        raise FileError(f"cannot {action}: {str(cause).strip()}") from error
