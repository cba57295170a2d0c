"""The progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def show_progress() -> Iterator[Callable[[str, int, int | None], None]]:
    """Yield a callback of (pass name, done count, total or None), which draws on a terminal."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(text_format_no_percentage="{task.completed:,}"),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,  # It may carry samples.
        disable=not console.is_terminal,
    ) as bar:

        def update_bar(pass_name: str, done_count: int, total: int | None) -> None:
            if [task.description for task in bar.tasks] != [pass_name]:
                for task in bar.task_ids:
                    bar.remove_task(task)
                bar.add_task(pass_name, total=total, completed=done_count)
            bar.update(bar.task_ids[0], completed=done_count)

        yield update_bar
