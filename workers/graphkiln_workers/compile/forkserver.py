"""The program that a worker compiles in: it imports the compiler once, and forks for each request.

    stdin:   {"op", ...}
    stdout:  {"pid"}, then from the child {"stage"}... and {"value"} or {"error"}, then {"exit"}

Messages are lines of JSON. Anything on stdin while a child runs kills the child, and so does the
end of stdin, which is how the death of the worker shows. The forkserver itself runs no model and
starts no thread, so it stays safe to fork.

multiprocessing's forkserver would leave it to the child to notice that its worker died, which a
child stuck in native code cannot, and would import the worker's main module again in each child.
"""

import contextlib
import dataclasses
import json
import os
import select
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from io import FileIO
from pathlib import Path
from typing import Any, NoReturn

from graphkiln import targets
from graphkiln.driver import pipeline
from graphkiln.driver.loading import with_inputs_named
from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.ir import sources
from graphkiln.options import Options
from graphkiln.report import Tuning
from graphkiln.search.tuning.key import tuning_key
from graphkiln.version import compiler_version
from graphkiln_workers.compile import model_limits

Message = dict[str, Any]


def _offers(request: Message, send: Callable[[Message], None]) -> object:
    chosen = [targets.resolve(name) for name in request["targets"]] or targets.available()
    return [
        {
            "target": target.name,
            "compiler_version": compiler_version(),
            "fingerprint": dataclasses.asdict(target.fingerprint),
        }
        for target in {target.name: target for target in chosen}.values()
    ]


@contextlib.contextmanager
def _admitted(request: Message) -> Iterator[tuple[Path, Options]]:
    """The model and its options, once it is unpacked and known to be within the limits."""
    sent, options, limits = (
        Path(request["model"]),
        Options.parse(request["options"]),
        request["limits"],
    )
    with sources.opened(sent, sent.parent, limits and limits[2]) as model:
        options = with_inputs_named(options, model)
        if limits:
            model_limits.check(model, options, *limits)
        yield model, options


def _tuning_key(request: Message, send: Callable[[Message], None]) -> object:
    samples = [Path(sample) for sample in request["samples"]]
    try:
        with _admitted(request) as (model, options):
            return tuning_key(model, samples, options)
    except Exception:  # The compile says what is wrong with the files.
        return None


def _compile(request: Message, send: Callable[[Message], None]) -> object:
    with _admitted(request) as (model, options):
        report = pipeline.run(
            model,
            Path(request["folder"]),
            options,
            [Path(sample) for sample in request["samples"]],
            on_phase=lambda stage: send({"stage": stage}),
            earlier=request["earlier"] and Tuning.model_validate(request["earlier"]),
            cached=request["cached"] and Path(request["cached"]),
        )
    return report.summary.model_dump(mode="json")


_OPERATIONS = {"offers": _offers, "tuning_key": _tuning_key, "compile": _compile}


def _write(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _send(descriptor: int, message: Message) -> None:
    _write(descriptor, json.dumps(message).encode() + b"\n")


def _child(request: Message, replies: int, lifeline: int) -> NoReturn:
    def exit_with_forkserver() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    def send(message: Message) -> None:
        _send(replies, message)

    try:
        threading.Thread(target=exit_with_forkserver, daemon=True).start()
        send({"value": _OPERATIONS[request["op"]](request, send)})
    except GraphkilnError as error:
        send({"error": [error.code, error.message]})
    except MemoryError:
        send({"error": [Code.MEMORY_LIMIT, "the compile asked for more memory than there is"]})
    except Exception as error:
        traceback.print_exc()
        cause = f"{type(error).__name__}: {one_line(error)}"
        send({"error": [Code.INTERNAL, f"the compiler failed unexpectedly: {cause}"]})
    finally:
        os._exit(0)


def _serve(request: Message, requests: FileIO, replies: int) -> None:
    from_child, to_parent = os.pipe()
    lifeline, held = os.pipe()
    pid = os.fork()
    if pid == 0:
        for descriptor in (from_child, held, replies, requests.fileno()):
            os.close(descriptor)
        _child(request, to_parent, lifeline)
    os.close(to_parent)
    os.close(lifeline)
    try:
        _send(replies, {"pid": pid})
        pending = b""
        while select.select([requests.fileno(), from_child], [], [])[0] == [from_child]:
            if not (data := os.read(from_child, 1 << 16)):
                break
            # Only whole lines go on, as the child may die in the middle of one.
            lines, newline, pending = (pending + data).rpartition(b"\n")
            _write(replies, lines + newline)
    finally:
        # A child that has closed its pipe is already exiting, and keeps its own status.
        os.kill(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        os.close(from_child)
        os.close(held)
    _send(replies, {"exit": status})


def main() -> None:
    # Moved aside, so that nothing a library prints or reads can disturb the protocol.
    requests, replies = FileIO(os.dup(0)), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # Fixed now, so that it names the code that was imported even if the files change later.
    compiler_version()
    try:
        while line := requests.readline():
            request = json.loads(line)
            if request["op"] in _OPERATIONS:
                _serve(request, requests, replies)
    except BrokenPipeError:
        sys.exit(1)


if __name__ == "__main__":
    main()
