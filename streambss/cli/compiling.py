"""The notice that explains the delay of a first run."""

import click

from streambss._kernels.jit import notify_compilation
from streambss.cli.messages import print_message


def _print_notice(is_cached: bool) -> None:
    if is_cached:
        advice = "This happens once; later runs do not wait for it."
    else:
        advice = "To do this only once, set NUMBA_CACHE_DIR to a writable directory."
    print_message(f"Compiling the inner loops. {advice}")


def announce_compiling() -> None:
    """Until the command ends, print the notice once if a kernel is compiled rather than loaded."""
    click.get_current_context().with_resource(notify_compilation(_print_notice))
