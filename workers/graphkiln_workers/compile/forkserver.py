"""The program that a worker compiles in: it imports the compiler once, and forks for each request.

Requests come on stdin and replies go to stdout, as `messages` defines them. Anything on stdin while
a child runs kills the child, and so does the end of stdin, which is how the death of the worker
shows. Whatever the child started, such as a C compiler, ends with it. Each child is confined to its
request's workplace. The forkserver itself runs no model and starts no thread, so it stays safe to
fork.

multiprocessing's forkserver would leave it to the child to notice that its worker died, which a
child stuck in native code cannot, and would import the worker's main module again in each child.
"""

import contextlib
import errno
import json
import os
import select
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from io import FileIO
from typing import NoReturn, assert_never

from pydantic import JsonValue

from graphkiln import targets
from graphkiln.driver import folders
from graphkiln.driver.loading import with_inputs_named
from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.ir import sources
from graphkiln.ir.folders import Folder
from graphkiln.options import Options
from graphkiln.protocol.wire import Failure
from graphkiln.report import Summary
from graphkiln.search.tuning.key import tuning_key
from graphkiln.version import compiler_version
from graphkiln_workers.compile import messages, model_limits
from graphkiln_workers.jobs.registry import Offer
from graphkiln_workers.process import children, confinement


def _offers(names: list[str]) -> list[Offer]:
    chosen = [targets.resolve(name) for name in names] or targets.available()
    return [
        Offer.of(target.name, compiler_version(), target.fingerprint, target.features)
        for target in {target.name: target for target in chosen}.values()
    ]


@contextlib.contextmanager
def _admitted(sent: messages.Submission) -> Iterator[tuple[Folder, Options]]:
    """The graphs and their options, once they are unpacked and known to be within the limits."""
    options, most = Options.parse(sent.options), sent.limits.tensor_bytes if sent.limits else None
    with sources.whole(sent.model, sent.model.parent, most) as source:
        if len(source.graphs) == 1:
            options = with_inputs_named(options, source.first)
        for graph in source.graphs.values() if sent.limits else ():
            assert sent.limits is not None
            model_limits.check(graph, options, sent.limits)
        yield source, options


def _tuning_key(sent: messages.Submission) -> str | None:
    # The compile says what is wrong with the files. One of several graphs is always tuned anew.
    with contextlib.suppress(GraphkilnError), _admitted(sent) as (source, options):
        return tuning_key(source.sole(), sent.samples, options)
    return None


def _compile(request: messages.Compile, on_phase: Callable[[str], None]) -> Summary:
    with _admitted(request.submission) as (source, options):
        report = folders.run(
            source,
            request.folder,
            options,
            request.submission.samples,
            on_phase=on_phase,
            earlier=request.earlier_tuning,
            cached=request.cached_graph,
        )
    return report.summary


def _answer(request: messages.Request, on_phase: Callable[[str], None]) -> JsonValue:
    match request:
        case messages.ListOffers():
            return [offer.model_dump() for offer in _offers(request.targets)]
        case messages.FindTuningKey():
            return _tuning_key(request.submission)
        case messages.Compile():
            return _compile(request, on_phase).model_dump(mode="json")
    assert_never(request)


def _write(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _is_for_lack_of_room(error: BaseException | None) -> bool:
    """Not by its text, which a model's names are part of."""
    while error is not None and getattr(error, "errno", None) != errno.ENOSPC:
        error = error.__cause__ or error.__context__
    return error is not None


def _child(request: messages.Request, replies: int, lifeline: int) -> NoReturn:
    def die_with_forkserver() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)  # The forkserver leads a process group of its own.

    def send(reply: messages.Reply) -> None:
        _write(replies, messages.line_of(reply))

    def fail(code: str, message: str) -> None:
        if _is_for_lack_of_room(sys.exception()):
            send(messages.LackedRoom())
            return
        # A library's text may not be Unicode.
        text = message.encode(errors="backslashreplace").decode()
        send(messages.Failed(error=Failure(code=code, message=text)))

    try:
        confinement.confine(request.workplace.folder, request.workplace.cache_home)
        threading.Thread(target=die_with_forkserver, daemon=True).start()
        value = _answer(request, lambda phase: send(messages.Began(phase=phase)))
        send(messages.Answered(value=value))
    except GraphkilnError as error:
        fail(error.code, error.message)
    except MemoryError:
        fail(Code.MEMORY_LIMIT, "the compile asked for more memory than there is")
    except Exception as error:  # The process ends here.
        traceback.print_exc()
        cause = f"{type(error).__name__}: {one_line(error)}"
        fail(Code.INTERNAL, f"the compiler failed unexpectedly: {cause}")
    finally:
        os._exit(0)


def _serve(request: messages.Request, requests: FileIO, replies: int) -> None:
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
        pending = b""
        while select.select([requests.fileno(), from_child], [], [])[0] == [from_child]:
            if not (data := os.read(from_child, 1 << 16)):
                break
            # Only whole lines go on, as the child may die in the middle of one.
            *lines, pending = (pending + data).split(b"\n")
            _write(replies, b"".join(messages.RELAYED + line + b"\n" for line in lines))
    finally:
        status = children.end_family(pid)
        os.close(from_child)
        os.close(held)
    _write(replies, messages.line_of(messages.Exited(status=status)))


def main() -> None:
    # Moved aside, so that nothing a library prints or reads can disturb the protocol.
    requests, replies = FileIO(os.dup(0)), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # Fixed now, so that it names the code that was imported even if the files change later.
    compiler_version()
    children.adopt_orphans()
    try:
        while line := requests.readline():
            if line != messages.KILL:
                _serve(messages.REQUESTS.validate_python(json.loads(line)), requests, replies)
    except BrokenPipeError:
        sys.exit(1)


if __name__ == "__main__":
    main()
