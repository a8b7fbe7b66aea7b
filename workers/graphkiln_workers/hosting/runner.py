"""The process that holds one session: `python -m` this module with the bundle's folder.

It replies once when the session is open, and then to each request on stdin. It exits when stdin
ends, also in the middle of a run.
"""

import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import onnxruntime as ort

from graphkiln.errors import Code, GraphkilnError, explaining, invalid_request
from graphkiln.protocol.stubs import inference_pb2 as pb
from graphkiln.runtime.manifest import Manifest
from graphkiln.runtime.session import load_session
from graphkiln_workers.hosting import protocol, tensors

# A protobuf message holds little more.
_MAX_OUTPUT_BYTES = 2 * 10**9
_UNSUPPORTED_PARAMETERS = ("classification", "shared_memory_region")


def _shape(arg: Any) -> list[int]:
    return [size if isinstance(size, int) and size >= 0 else -1 for size in arg.shape]


def _spelled(arg: Any) -> str:
    return f"{arg.name!r} ({tensors.datatype_of(arg.type)} {_shape(arg)})"


class Model:
    """Outputs that the protocol has no type for, such as sequences and maps, are left out."""

    def __init__(self, folder: Path) -> None:
        # After an upgrade of ONNX Runtime a CPU's bundle still runs. A device's must not move.
        manifest = Manifest.read(folder)
        self._scalars = manifest.interface.scalars if manifest.interface else []
        try:
            session = self._session = load_session(folder, fallback=manifest.is_for_cpu)
        except GraphkilnError as error:
            raise GraphkilnError(
                error.code, error.message.replace(f" {str(folder)!r}", "").replace(f"{folder}/", "")
            ) from None
        self._inputs = {arg.name: arg for arg in session.get_inputs()}
        self._listing = "the inputs are " + ", ".join(map(_spelled, self._inputs.values()))
        self._outputs = {a.name: a for a in session.get_outputs() if tensors.datatype_of(a.type)}
        defaults: list[Any] = getattr(session, "get_overridable_initializers", list)()
        self._accepted = self._inputs | {arg.name: arg for arg in defaults}
        unserved = [arg for arg in self._inputs.values() if not tensors.datatype_of(arg.type)]
        for arg in unserved or ([] if self._outputs else session.get_outputs()):
            message = f"the protocol has no datatype for {arg.name!r}, which is a {arg.type}"
            raise GraphkilnError(Code.UNSUPPORTED_MODEL, message)

    def describe(self) -> pb.ModelMetadataResponse:
        inputs, outputs = (
            [
                pb.TensorMetadata(name=name, datatype=tensors.datatype_of(a.type), shape=_shape(a))
                for name, a in args.items()
            ]
            for args in (self._inputs, self._outputs)
        )
        return pb.ModelMetadataResponse(platform="onnxruntime_onnx", inputs=inputs, outputs=outputs)

    def infer(self, request: pb.ModelInferRequest) -> pb.ModelInferResponse:
        given = {name for each in request.inputs for name in each.parameters}
        given |= {name for each in request.outputs for name in each.parameters}
        if asked := given.intersection(_UNSUPPORTED_PARAMETERS):
            raise invalid_request(f"the parameter {min(asked)!r} is not supported")
        names = [each.name for each in request.outputs] or list(self._outputs)
        if unknown := [name for name in names if name not in self._outputs]:
            known = ", ".join(map(_spelled, self._outputs.values()))
            raise invalid_request(
                f"there is no output {unknown[0][:200]!r}; the outputs are {known}"
            )
        feed, distinct = self._feed(request), list(dict.fromkeys(names))
        # ONNX Runtime's errors share no base class.
        with explaining(Code.INVALID_REQUEST, "the model fails on these inputs", Exception):
            results = dict(zip(distinct, self._session.run(distinct, feed), strict=True))
        if sum(getattr(results[name], "nbytes", 0) for name in names) > _MAX_OUTPUT_BYTES:
            raise GraphkilnError(Code.TOO_LARGE, "the outputs are over 2 GB: send a smaller batch")
        response = pb.ModelInferResponse(id=request.id)
        for name in names:
            if (array := results[name]) is not None:
                datatype = tensors.datatype_of(self._outputs[name].type)
                response.outputs.add(name=name, datatype=datatype, shape=array.shape)
                response.raw_output_contents.append(tensors.to_raw(datatype, array))
        return response

    def _feed(self, request: pb.ModelInferRequest) -> dict[str, Any]:
        raws, feed = request.raw_input_contents, {}
        if raws and len(raws) != len(request.inputs):
            raise invalid_request(
                f"{len(request.inputs)} inputs need as many raw contents, not {len(raws)}"
            )
        for index, given in enumerate(request.inputs):
            name, datatype, shape = given.name, given.datatype, list(given.shape)
            if name not in self._accepted:
                raise invalid_request(f"there is no input {name[:200]!r}; {self._listing}")
            if name in feed:
                raise tensors.refuse(name, "is given twice")
            _check(self._accepted[name], datatype, shape)
            if name in self._scalars:
                if shape not in ([], [1]):  # Triton's clients write a scalar as [1].
                    raise tensors.refuse(
                        name, f"has the shape {shape[:20]}, but the model takes []"
                    )
                shape = []
            if raws:
                feed[name] = tensors.from_raw(name, datatype, shape, raws[index])
            elif field := tensors.KINDS[datatype].field:
                values = list(getattr(given.contents, field))
                feed[name] = tensors.from_values(name, datatype, shape, values)
            else:
                raise tensors.refuse(name, f"is {datatype}, which needs raw_input_contents")
        for name, arg in self._inputs.items():
            if name not in feed and not arg.type.startswith("optional"):
                raise tensors.refuse(name, f"is missing; {self._listing}")
        return feed


def _check(arg: Any, datatype: str, shape: list[int]) -> None:
    if datatype != (expected := tensors.datatype_of(arg.type)):
        raise tensors.refuse(arg.name, f"is {datatype[:20]}, but the model takes {expected}")
    # ONNX Runtime shows an unknown rank as that of a scalar, and then takes any.
    sizes = _shape(arg)
    pairs = zip(sizes, shape, strict=False)
    if sizes and (len(sizes) != len(shape) or any(want not in (-1, size) for want, size in pairs)):
        raise tensors.refuse(arg.name, f"has the shape {shape[:20]}, but the model takes {sizes}")


def _read_requests(pipe: BinaryIO, requests: "queue.Queue[bytes]") -> None:
    while len(head := pipe.read(protocol.LENGTH.size)) == protocol.LENGTH.size:
        requests.put(pipe.read(protocol.LENGTH.unpack(head)[0]))
    os._exit(0)


def _answer(pipe: BinaryIO, action: Callable[[], bytes]) -> None:
    try:
        reply = protocol.DONE + action()
    except GraphkilnError as error:
        reply = protocol.failure(error)
    except Exception as error:  # The request ends here, and its caller needs an answer.
        traceback.print_exc()
        message = f"the session failed unexpectedly: {type(error).__name__}"
        reply = protocol.failure(GraphkilnError(Code.INTERNAL, message))
    pipe.writelines([protocol.LENGTH.pack(len(reply)), reply])
    pipe.flush()


def main() -> None:
    requests: queue.Queue[bytes] = queue.Queue()
    # Moved aside, so that nothing a library prints can disturb the replies.
    replies, models = os.fdopen(os.dup(1), "wb"), list[Model]()
    os.dup2(2, 1)
    threading.Thread(target=_read_requests, args=(sys.stdin.buffer, requests)).start()
    ort.set_default_logger_severity(4)  # A caller's mistake goes to the caller, not to the log.

    def start() -> bytes:
        models.append(Model(Path(sys.argv[1])))
        return models[0].describe().SerializeToString()

    def infer() -> bytes:
        request = pb.ModelInferRequest.FromString(requests.get())
        return models[0].infer(request).SerializeToString()

    _answer(replies, start)
    while models:
        _answer(replies, infer)


if __name__ == "__main__":
    main()
