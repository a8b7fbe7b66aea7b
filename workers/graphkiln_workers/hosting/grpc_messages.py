"""The Open Inference Protocol's gRPC messages, to and from tensors."""

from graphkiln.errors import invalid_request
from graphkiln.protocol.stubs import inference_pb2 as pb
from graphkiln_workers.hosting import tensors
from graphkiln_workers.hosting.tensors import Tensor


def decode(message: bytes) -> tuple[list[Tensor], list[str], str]:
    """The inputs, the names of the outputs that are wanted, and the request's id."""
    request = pb.ModelInferRequest.FromString(message)
    tensors.check_parameters(key for each in request.inputs for key in each.parameters)
    tensors.check_parameters(key for each in request.outputs for key in each.parameters)
    raws = request.raw_input_contents
    if raws and len(raws) != len(request.inputs):
        raise invalid_request(
            f"{len(request.inputs)} inputs need as many raw contents, not {len(raws)}"
        )
    inputs = [
        Tensor(given.name, given.datatype, list(given.shape), raws[n] if raws else _values(given))
        for n, given in enumerate(request.inputs)
    ]
    return inputs, [each.name for each in request.outputs], request.id


def encode(outputs: list[Tensor], id: str) -> bytes:
    response = pb.ModelInferResponse(id=id)
    for name, datatype, shape, array in outputs:
        response.outputs.add(name=name, datatype=datatype, shape=shape)
        response.raw_output_contents.append(tensors.to_raw(datatype, array))
    return response.SerializeToString()


def _values(given: pb.Tensor) -> list[object]:
    kind = tensors.KINDS.get(given.datatype)
    return list(getattr(given.contents, kind.field)) if kind and kind.field else []
