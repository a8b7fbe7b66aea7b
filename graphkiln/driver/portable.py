"""Make the portable graph and, if it is wrong, find the rule at fault and go without it."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from graphkiln import passes
from graphkiln.driver import outlining
from graphkiln.driver.context import Context
from graphkiln.driver.loading import open_model
from graphkiln.driver.progress import Progress, rule_records
from graphkiln.errors import Code, GraphkilnError
from graphkiln.ir import walk
from graphkiln.ir.load import Loaded
from graphkiln.ir.save import data_path, save, to_text
from graphkiln.report import DIFFERENT, Blame, Report, Verification
from graphkiln.rewrite.manager import PassManager, RuleCrash
from graphkiln.rewrite.trace import Trace
from graphkiln.runtime.manifest import DUMPS, PORTABLE, REPORT, SESSION_DUMPS
from graphkiln.verification.reference import NOT_ASKED_FOR

_MAX_BLAMED = 8


def make(c: Context) -> None:
    """Take the cached graph, or else rewrite the original; and verify the result."""
    c.portable_folder.mkdir()
    if c.cached_graph is not None and _reuse(c, c.cached_graph):
        return
    loaded, skip = c.original, set(c.options.skip)
    while True:
        trace = Trace(skip)
        try:
            _rewrite(c, loaded, trace, c.portable)
        except RuleCrash as crash:
            blame = Blame(rule=crash.rule, owner="graphkiln", tensor=None, reason=str(crash))
        else:
            if (result := _verify(c, c.portable)).verdict != DIFFERENT:
                c.report.operators["after"] = walk.operator_counts(loaded.model)
                c.record_check("graph", result)
                return
            with c.progress.phase("blame"):
                blame = _bisect(c, trace, result)
        if len(c.report.blamed) == _MAX_BLAMED or blame.rule in skip:
            message = f"{c.model.name}: too many rules go wrong; the last: {blame.reason}"
            raise GraphkilnError(Code.VERIFICATION_FAILED, message)
        c.report.blamed.append(blame)
        skip.add(blame.rule)
        loaded = open_model(c)


def _reuse(c: Context, cached: Path) -> bool:
    """Other samples may show a fault in the graph, and then it is made again."""
    earlier, report = Report.model_validate_json((cached / REPORT).read_bytes()), c.report
    names = [phase.name for phase in earlier.stages]
    for phase in earlier.stages[names.index(next(iter(passes.PASSES))) : names.index("save") + 1]:
        c.progress.phases[phase.name] = phase.model_copy(update={"seconds": 0})
    if (result := _verify(c, cached / PORTABLE)).verdict == DIFFERENT:
        return False
    (cached / REPORT).unlink()
    shutil.rmtree(cached / SESSION_DUMPS, ignore_errors=True)
    for path in cached.iterdir():
        shutil.move(path, c.portable_folder / path.name)
    own = {rule.name for rule in passes.all_rules()}
    report.blamed += (blame for blame in earlier.blamed if blame.rule in own)
    report.patterns, report.fusion, report.graph_reused = earlier.patterns, earlier.fusion, True
    report.operators["after"] = earlier.operators["after"]
    c.record_check("graph", result)
    return True


def _verify(c: Context, path: Path) -> Verification:
    if c.reference is None:
        return NOT_ASKED_FOR
    with c.progress.phase("verify graph"):
        return c.reference.check_model(path)


def _rewrite(c: Context, loaded: Loaded, trace: Trace, path: Path) -> None:
    """Run the passes over `loaded`, outline what the options ask for, and save it at `path`."""
    manager, model, options = PassManager(loaded, trace), loaded.model, c.options

    def dump(name: str) -> None:
        if options.dump_ir:
            (path.parent / DUMPS).mkdir(exist_ok=True)
            (path.parent / DUMPS / f"{name}.onnxtxt").write_text(to_text(model), encoding="utf-8")

    dump("0-load")
    for number, (name, rules) in enumerate(passes.PASSES.items(), 1):
        with c.progress.phase(name) as record:
            manager.run_pass(name, rules)
            record.nodes = sum(walk.operator_counts(model).values())
            record.rules = rule_records(trace, name)
        dump(f"{number}-{name}")
        if name == "simplify" and options.patterns:
            with c.progress.phase("patterns"):
                c.report.patterns = outlining.outline_patterns(model, options.patterns)
    manager.finish(fix_outputs=bool(options.input_shapes))
    if options.fuse_groups:
        shapes = {name: np.shape(value) for feed in c.samples[:1] for name, value in feed.items()}
        with c.progress.phase("fusion groups"):
            limit = options.max_group_size
            c.report.fusion = outlining.outline_groups(model, limit, shapes | options.test_shapes)
    with c.progress.phase("save"):
        data_path(path).unlink(missing_ok=True)
        save(model, path, external=bool(loaded.data_files))


def _bisect(c: Context, trace: Trace, wrong: Verification) -> Blame:
    """Find the first firing after which the model is wrong."""
    # The trials leave no mark on the report or the timings.
    trial = replace(c, progress=Progress(), report=Report.model_construct())
    path = c.work / "prefix.onnx"
    good, bad = -1, len(trace.firings)
    while bad - good > 1:
        middle = (good + bad) // 2
        _rewrite(trial, open_model(c), Trace(trace.skip, middle), path)
        if (result := _verify(trial, path)).verdict == DIFFERENT:
            bad, wrong = middle, result
        else:
            good = middle
    if bad == 0:
        message = f"{c.model.name}: the result is wrong before any rule fires: {wrong.reason}"
        raise GraphkilnError(Code.VERIFICATION_FAILED, message)
    rule, tensor = trace.firings[bad - 1]
    return Blame(rule=rule, owner="graphkiln", tensor=tensor, reason=wrong.reason or "")
