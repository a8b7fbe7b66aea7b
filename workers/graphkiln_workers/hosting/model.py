"""An open bundle, which checks a request's tensors and runs them. Threads may share it."""

import functools
import warnings
from pathlib import Path
from typing import Any

import onnxruntime as ort

from graphkiln.errors import Code, GraphkilnError, invalid_request, one_line
from graphkiln.protocol.stubs import inference_pb2 as pb
from graphkiln.runtime import providers
from graphkiln.runtime.manifest import Manifest
from graphkiln.runtime.session import HostMismatchWarning, choose
from graphkiln_workers.hosting import outputs, tensors
from graphkiln_workers.hosting.tensors import Tensor

# A protobuf message holds little more.
_MAX_OUTPUT_BYTES = 2 * 10**9


class Model:
    def __init__(self, folder: Path) -> None:
        # After an upgrade of ONNX Runtime a CPU's bundle still runs. A device's must not move.
        manifest = Manifest.read(folder)
        self._scalars = manifest.interface.scalars if manifest.interface else []
        self._is_on_device = not manifest.is_for_cpu
        try:
            choice = choose(folder, fallback=manifest.is_for_cpu)
        except GraphkilnError as error:
            self._check_device_memory(error.__cause__ or error, "to open the model")
            raise GraphkilnError(
                error.code, error.message.replace(f" {str(folder)!r}", "").replace(f"{folder}/", "")
            ) from None
        if choice.doubt is not None:
            warnings.warn(choice.doubt, HostMismatchWarning, stacklevel=1)
        session = self._session = choice.session
        self._graphs = [folder / spec.model for spec in choice.specs]
        self._inputs = {arg.name: arg for arg in session.get_inputs()}
        self._outputs = outputs.served(session.get_outputs(), self._shown_shape)
        defaults: list[Any] = getattr(session, "get_overridable_initializers", list)()
        self._accepted = self._inputs | {arg.name: arg for arg in defaults}
        unserved = [arg for arg in self._inputs.values() if not tensors.datatype_of(arg.type)]
        for arg in unserved or ([] if self._outputs else session.get_outputs()):
            message = f"the protocol has no datatype for {arg.name!r}, which is a {arg.type}"
            raise GraphkilnError(Code.UNSUPPORTED_MODEL, message)
        about = self.description = pb.ModelMetadataResponse(platform="onnxruntime_onnx")
        for name, arg in self._inputs.items():
            datatype = tensors.datatype_of(arg.type)
            about.inputs.add(name=name, datatype=datatype, shape=self._shown_shape(arg))
        for name, output in self._outputs.items():
            about.outputs.add(name=name, datatype=output.datatype, shape=output.shape)
        self._listing = f"the inputs are {_spelled(about.inputs)}"

    def run(self, inputs: list[Tensor], names: list[str], options: ort.RunOptions) -> list[Tensor]:
        """Compute the named outputs, or all. An optional one without a value is left out."""
        names = names or list(self._outputs)
        if unknown := [name for name in names if name not in self._outputs]:
            known = _spelled(self.description.outputs)
            raise invalid_request(
                f"there is no output {unknown[0][:200]!r}; the outputs are {known}"
            )
        feed = self._feed(inputs)
        sources = list(dict.fromkeys(self._outputs[name].source for name in names))
        try:
            results = dict(zip(sources, self._session.run(sources, feed, options), strict=True))
        except Exception as error:  # ONNX Runtime's errors share no base class.
            self._check_device_memory(error, "for these inputs")
            raise invalid_request(f"the model fails on these inputs: {one_line(error)}") from None
        made, size = [], 0
        for name in names:
            output = self._outputs[name]
            if (result := results[output.source]) is not None:
                array = output.make(result)
                made.append(Tensor(name, output.datatype, list(array.shape), array))
                if (size := size + array.nbytes) > _MAX_OUTPUT_BYTES:
                    message = "the outputs are over 2 GB: send a smaller batch"
                    raise GraphkilnError(Code.TOO_LARGE, message)
        return made

    def _check_device_memory(self, error: BaseException, purpose: str) -> None:
        if self._is_on_device and providers.is_out_of_memory(error):
            message = f"the device has too little memory {purpose}: {providers.cause_of(error)}"
            raise GraphkilnError(Code.MEMORY_LIMIT, message) from None

    def _feed(self, inputs: list[Tensor]) -> dict[str, Any]:
        feed = {}
        for given in inputs:
            name, shape = given.name, given.shape
            if name not in self._accepted:
                raise invalid_request(f"there is no input {name[:200]!r}; {self._listing}")
            if name in feed:
                raise tensors.refuse(name, "is given twice")
            _check(self._accepted[name], given.datatype, shape)
            if name in self._scalars:
                if shape not in ([], [1]):  # Triton's clients write a scalar as [1].
                    raise tensors.refuse(
                        name, f"has the shape {shape[:20]}, but the model takes []"
                    )
                shape = []
            feed[name] = tensors.array_of(given._replace(shape=shape))
        for name, arg in self._inputs.items():
            if name not in feed and not arg.type.startswith("optional"):
                raise tensors.refuse(name, f"is missing; {self._listing}")
        return feed

    def _shown_shape(self, arg: Any) -> list[int]:
        """The protocol cannot say that a rank is unknown. Any number of elements comes nearest."""
        if arg.shape or arg.name in self._scalars or arg.name in self._declared_scalars:
            return _shape(arg)
        return [-1]

    @functools.cached_property
    def _declared_scalars(self) -> set[str]:
        """ONNX Runtime shows an unknown rank as that of a scalar, so only the graph can tell."""
        import onnx  # Few sessions need it, and it would add to the memory of each.

        def is_scalar(declared: onnx.TypeProto) -> bool:
            if declared.HasField("optional_type"):
                return is_scalar(declared.optional_type.elem_type)
            return declared.tensor_type.HasField("shape") and not declared.tensor_type.shape.dim

        graphs = (onnx.load(path, load_external_data=False).graph for path in self._graphs)
        return {end.name for g in graphs for end in (*g.input, *g.output) if is_scalar(end.type)}


def _shape(arg: Any) -> list[int]:
    return [size if isinstance(size, int) and size >= 0 else -1 for size in arg.shape]


def _spelled(ends: Any) -> str:
    return ", ".join(f"{end.name!r} ({end.datatype} {list(end.shape)})" for end in ends)


def _check(arg: Any, datatype: str, shape: list[int]) -> None:
    if datatype != (expected := tensors.datatype_of(arg.type)):
        raise tensors.refuse(arg.name, f"is {datatype[:20]}, but the model takes {expected}")
    # ONNX Runtime shows an unknown rank as that of a scalar, and then takes any.
    sizes = _shape(arg)
    pairs = zip(sizes, shape, strict=False)
    if sizes and (len(sizes) != len(shape) or any(want not in (-1, size) for want, size in pairs)):
        raise tensors.refuse(arg.name, f"has the shape {shape[:20]}, but the model takes {sizes}")
