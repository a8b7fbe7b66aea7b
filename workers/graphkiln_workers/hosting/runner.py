"""The process that holds one session: `python -m` this module with the bundle's folder.

It replies once when the session is open, and then to each request on stdin, as its run ends. It
exits when stdin ends, also in the middle of a run. It uses no network, and writes no file.
"""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO

import onnxruntime as ort

from graphkiln.errors import Code, GraphkilnError
from graphkiln_workers.hosting import grpc_messages, http_bodies, protocol
from graphkiln_workers.hosting.model import Model
from graphkiln_workers.hosting.protocol import HttpHead, Message


class _Runner:
    def __init__(self, replies: BinaryIO) -> None:
        self._replies, self._writing = replies, threading.Lock()
        self._threads = ThreadPoolExecutor(protocol.MAX_RUNS)
        self._runs: dict[int, ort.RunOptions] = {}
        self._model: Model

    def open(self, folder: Path) -> Message:
        self._model = Model(folder)
        return [self._model.description.SerializeToString()]

    def listen(self, pipe: BinaryIO) -> None:
        try:
            while len(frame := pipe.read(protocol.FRAME.size)) == protocol.FRAME.size:
                number, size = protocol.FRAME.unpack(frame)
                if size:
                    self._begin(number, pipe, size)
                elif (options := self._runs.get(number)) is not None:
                    options.terminate = True
        except Exception:  # The pipe is out of step, so the worker has to start another process.
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def answer(self, number: int, action: Callable[[], Message]) -> None:
        try:
            reply = [protocol.DONE, *action()]
        except GraphkilnError as error:
            reply = protocol.failure(error)
        except Exception as error:  # The request ends here, and its caller needs an answer.
            traceback.print_exc()
            message = f"the session failed unexpectedly: {type(error).__name__}"
            reply = protocol.failure(GraphkilnError(Code.INTERNAL, message))
        self._runs.pop(number, None)
        with self._writing:
            self._replies.writelines([protocol.FRAME.pack(number, sum(map(len, reply))), *reply])
            self._replies.flush()

    def _begin(self, number: int, pipe: BinaryIO, size: int) -> None:
        options = self._runs[number] = ort.RunOptions()
        if pipe.read(1) == protocol.INFER_HTTP:
            head, _ = HttpHead.split(line := pipe.readline())
            action = partial(self._infer_http, head, [pipe.read(size - 1 - len(line))], options)
        else:
            action = partial(self._infer, [pipe.read(size - 1)], options)
        self._threads.submit(self.answer, number, action)

    # A request comes in a list, so that taking it out frees it before the run.

    def _infer(self, request: Message, options: ort.RunOptions) -> Message:
        inputs, names, id = grpc_messages.decode(request.pop())
        return [grpc_messages.encode(self._model.run(inputs, names, options), id)]

    def _infer_http(self, head: HttpHead, body: Message, options: ort.RunOptions) -> Message:
        inputs, asked = http_bodies.decode(body.pop(), head.json_length)
        names = [each.name for each in asked.outputs or ()]
        return http_bodies.encode(self._model.run(inputs, names, options), asked, head)


def main() -> None:
    # Moved aside, so that nothing a library prints can disturb the replies.
    runner = _Runner(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)
    listening = threading.Thread(target=runner.listen, args=(sys.stdin.buffer,))
    listening.start()
    ort.set_default_logger_severity(4)  # A caller's mistake goes to the caller, not to the log.
    runner.answer(protocol.OPENING, partial(runner.open, Path(sys.argv[1])))
    listening.join()  # A pool of threads takes no work once the main thread has ended.


if __name__ == "__main__":
    main()
