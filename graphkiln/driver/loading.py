"""The first steps of a compile: check the request, load the model, and run the original."""

from dataclasses import replace
from pathlib import Path

from graphkiln.analysis import workload
from graphkiln.backend.build import rule_names
from graphkiln.backend.placement import pins
from graphkiln.driver import admission, precision
from graphkiln.driver.context import Context
from graphkiln.errors import invalid_options, suggest
from graphkiln.ir import walk
from graphkiln.ir.load import Loaded, load
from graphkiln.ir.read import sole_input
from graphkiln.ir.save import save
from graphkiln.options import Options
from graphkiln.ort import kernels
from graphkiln.ort.session import OrtError, open_plain
from graphkiln.rewrite import prepare
from graphkiln.runtime.manifest import Interface
from graphkiln.targets.target import CPU
from graphkiln.verification.reference import Reference
from graphkiln.verification.relations import spell_shapes
from graphkiln.verification.running import plain_words
from graphkiln.verification.samples import check_can_hold_out, read_samples


def with_inputs_named(options: Options, path: Path) -> Options:
    """An empty name in the options' shapes stands for the model's only input."""
    changes = {}
    for option in ("input_shapes", "test_shapes"):
        if "" in (shapes := getattr(options, option)):
            name = sole_input(path, option)
            changes[option] = {given or name: sizes for given, sizes in shapes.items()}
    return options.model_copy(update=changes)


def check_options(c: Context) -> None:
    """Raise `invalid_options` for one that names nothing, or has no effect on the target."""
    options, target, known = c.options, c.target, rule_names()
    for name in options.skip:
        if name not in known:
            hint = suggest(name, known, "`graphkiln rules` lists them")
            raise invalid_options(f"skip: there is no rule {name!r}; {hint}")
    if options.memory_budget is not None and target.compiles:
        message = f"memory_budget: {target.device} decides the order and the memory by itself"
        raise invalid_options(message)
    precision.check(options, target)
    pins.check_devices(options.place, target)


def open_model(c: Context) -> Loaded:
    """Load the model afresh, with the opset and the interface that the options ask for."""
    loaded, options = load(c.model, c.work), c.options
    kernels.check_readable(loaded.model, c.model.name)
    loaded = prepare.upgrade(
        prepare.free_zeros(loaded, options.input_shapes, c.work), options.opset
    )
    prepare.pin_inputs(loaded.model, options.input_shapes)
    prepare.check_shapes(loaded.model.graph, options.test_shapes, "test_shapes")
    prepare.expose(loaded.model, options.keep)
    return loaded


def load_model(c: Context) -> None:
    """Read the model and the samples, and note what the passes will change."""
    c.original = open_model(c)
    admission.check_nothing_is_lost(c.original)
    admission.check_well_formed(c.original, c.work, is_run_later=c.options.verify)
    graph = c.original.model.graph
    if zeros := prepare.declared_zeros(graph, c.options.input_shapes):
        # Folding such sizes would turn a run that fails into a model that does not load.
        c.options = c.options.model_copy(update={"skip": tuple(rule_names())})
        c.report.warnings.append(f"no rule was applied, as {zeros}")
    c.samples = read_samples(c.sample_files, graph)
    if c.options.max_error:
        check_can_hold_out(c.samples)
    c.interface = Interface(
        [value.name or "" for value in graph.inputs if not value.is_initializer()],
        [value.name or "" for value in graph.outputs],
        [v.name or "" for v in graph.inputs if v.shape is not None and not len(v.shape)],
    )
    c.tensor_names = {value.name or "" for value in walk.defined(graph)}
    c.report.operators["before"] = walk.operator_counts(c.original.model)


def run_original(c: Context) -> None:
    """Record the outputs that every result is checked against."""
    options = c.options
    # Devices' kernels refuse empty tensors, which would send most of a model back to the CPU.
    c.reference = Reference(
        c.original,
        c.work,
        c.samples,
        options.test_shapes,
        keep=options.keep,
        empties=c.target.device == CPU,
        metrics=options.error_metric,
        measures=options.max_error is not None,
        threads=options.threads,
    )
    if options.input_shapes and (failure := c.reference.failure) is not None:
        _check_input_shapes(c, failure)


def _check_input_shapes(c: Context, failure: str) -> None:
    """No input runs. The shapes are at fault if others do, or if the model cannot have them."""
    free = replace(c, options=c.options.model_copy(update={"input_shapes": {}, "test_shapes": {}}))
    if not Reference(open_model(free), c.work, [], {}, tests=1, threads=c.options.threads).feeds:
        save(c.original.model, pinned := c.work / "pinned.onnx", external=True)
        try:
            open_plain(pinned, threads=1)
        except OrtError as error:
            failure = plain_words(error)
        else:
            return
    shapes = spell_shapes(c.options.input_shapes)
    raise invalid_options(f"input_shapes: the original model fails at {shapes}: {failure}")


def choose_workload(c: Context) -> None:
    """Choose the inputs that sizes, costs and memory are counted for."""
    generated = c.reference.usual_feeds(c.options.test_shapes) if c.reference else []
    c.workload = workload.choose(c.original.model, c.samples, generated, c.options.test_shapes)
    if c.options.memory_budget is not None and c.workload.is_assumed:
        raise invalid_options(
            "memory_budget: the model's inputs have free axes, and memory depends on their sizes; "
            "give a sample, or test_shapes or input_shapes for each",
        )
