"""Turn whatever goes wrong in a compile into one clear error."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.ir import protos
from graphkiln.ir.external import data_files, is_plain
from graphkiln.ir.read import invalid, read_proto
from graphkiln.ort import kernels


@contextlib.contextmanager
def explaining_faults(model: Path, folder: Path | None = None) -> Iterator[None]:
    """Turn whatever a compile raises into a `GraphkilnError` that does not name its `folder`."""
    try:
        yield
    except GraphkilnError as error:
        if "'utf-8' codec" in error.message:
            _blame_bad_text(model)
        if folder is None or f"{folder}/" not in error.message:
            raise
        raise GraphkilnError(error.code, error.message.replace(f"{folder}/", "")) from None
    except (OSError, MemoryError) as error:
        cause = "out of memory" if isinstance(error, MemoryError) else one_line(error)
        raise GraphkilnError(Code.COMPILE_FAILED, f"{model.name}: {cause}") from error
    except RecursionError:
        message = f"{model.name}: it nests subgraphs and functions too deeply to be compiled"
        raise GraphkilnError(Code.TOO_LARGE, message) from None
    except Exception as error:
        _blame_bad_text(model)
        # Passes trust that operators are used as the standard says. If not, that is the cause.
        if is_plain(model, data_files(model).values()):
            kernels.missing_operator(model, model.name)
        fault = f"{type(error).__name__}: {one_line(error)}"
        raise GraphkilnError(Code.INTERNAL, f"{model.name}: a bug in graphkiln: {fault}") from error


def _blame_bad_text(model: Path) -> None:
    if text := protos.first_bad_text(read_proto(model)):
        raise invalid(model, f"the file is damaged: {text} is not UTF-8") from None
