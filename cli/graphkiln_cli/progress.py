"""Progress on standard error, if that is a terminal."""

import contextlib
import sys
from collections.abc import Iterator

from graphkiln.options import OnProgress
from graphkiln_cli.terminal import printable, say, spell_size

_TRANSFERS = ("upload", "download")
# In order. A phase that is not here leaves the bar where it is.
_PHASES = (
    *("queued", "fetch", "load", "run original", "simplify", "recognise", "fuse", "save"),
    *("verify graph", "partition", "build session", "verify session", "tune", "precision"),
    *("plan memory", "libraries", "segments", "portable session", "measure", "describe", "store"),
)


@contextlib.contextmanager
def shown() -> Iterator[OnProgress | None]:
    """One bar each for the upload, the compile and the download. They go when the block ends."""
    try:
        with _bars() if sys.stderr.isatty() else contextlib.nullcontext() as tell:
            yield tell
    except KeyboardInterrupt:
        say("cancelled", error=True)
        raise


@contextlib.contextmanager
def _bars() -> Iterator[OnProgress]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

    note = TextColumn("{task.fields[note]}", markup=False)
    columns = TextColumn("{task.description:<8}"), BarColumn(30), TimeElapsedColumn(), note
    bars = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    tasks: dict[str, TaskID] = {}

    def tell(step: str, done: int, total: int | None) -> None:
        if step in _TRANSFERS:
            row, text = step, spell_size(done) + (f" of {spell_size(total)}" if total else "")
        else:
            row, text, total = "compile", printable(step), len(_PHASES)
        if row not in tasks:
            for task in bars.tasks:
                bars.update(task.id, completed=task.total, note="done")
            tasks[row] = bars.add_task(row, total=total, note=text)
        reached = done if step in _TRANSFERS else _PHASES.index(step) if step in _PHASES else None
        bars.update(tasks[row], completed=reached, total=total, note=text)

    with bars:
        yield tell
