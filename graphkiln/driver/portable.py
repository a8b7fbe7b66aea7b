"""Make the portable graph and, if it is wrong, find the rule at fault and go without it."""

import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from graphkiln import passes
from graphkiln.driver import outlining
from graphkiln.driver.progress import Progress, rule_records
from graphkiln.errors import Code, GraphkilnError, one_line
from graphkiln.ir import walk
from graphkiln.ir.load import Loaded
from graphkiln.ir.save import data_path, save
from graphkiln.ir.text import to_text
from graphkiln.options import Options
from graphkiln.passes.optimise import Optimiser, open_model
from graphkiln.report import DIFFERENT, Blame, Report, Verification
from graphkiln.rewrite.trace import Trace
from graphkiln.runtime.manifest import DUMPS, PORTABLE, REPORT
from graphkiln.verification.reference import NOT_ASKED_FOR, Reference

_MAX_BLAMED = 8


class _RuleCrash(Exception):
    """The running rule raised an error, and may have left the graph half edited."""


@dataclass
class PortableGraph:
    """Writes `model.onnx` into `folder`."""

    folder: Path
    work: Path
    options: Options
    progress: Progress
    shapes: outlining.Shapes
    """Typical sizes of the inputs."""

    def make(
        self, loaded: Loaded, reference: Reference | None, cached: Path | None = None
    ) -> tuple[dict[str, int], Verification]:
        """Optimise `loaded`, or take the graph in `cached`; count its operators, and verify it."""
        if cached is not None and (reused := self._reuse(cached, reference)) is not None:
            return reused
        loaded, checked = self._make(loaded, reference)
        return walk.operator_counts(loaded.model), checked

    def _reuse(
        self, cached: Path, reference: Reference | None
    ) -> tuple[dict[str, int], Verification] | None:
        """Other samples may show a fault in the graph, and then it is made again."""
        earlier, progress = (
            Report.model_validate_json((cached / REPORT).read_bytes()),
            self.progress,
        )
        names = [stage.name for stage in earlier.stages]
        for stage in earlier.stages[
            names.index(next(iter(passes.PASSES))) : names.index("save") + 1
        ]:
            progress.stages[stage.name] = stage.model_copy(update={"seconds": 0})
        with progress.stage("verify graph"):
            result = (
                NOT_ASKED_FOR if reference is None else reference.check_model(cached / PORTABLE)
            )
        if result.verdict == DIFFERENT:
            return None
        (cached / REPORT).unlink()
        for path in cached.iterdir():
            shutil.move(path, self.folder / path.name)
        own = {rule.name for rule in passes.all_rules()}
        progress.blamed += (blame for blame in earlier.blamed if blame.rule in own)
        progress.patterns, progress.fusion = earlier.patterns, earlier.fusion
        progress.graph_reused = True
        return earlier.operators["after"], result

    def _make(self, loaded: Loaded, reference: Reference | None) -> tuple[Loaded, Verification]:
        skip, path = set(self.options.skip), self.folder / PORTABLE
        while True:
            trace = Trace(skip)
            try:
                self._optimise(loaded, trace, path, self.progress, dump=self.options.dump_ir)
            except _RuleCrash as crash:
                blame = Blame(rule=trace.rule, owner="graphkiln", tensor=None, reason=str(crash))
            else:
                if reference is None:
                    return loaded, NOT_ASKED_FOR
                with self.progress.stage("verify graph"):
                    result = reference.check_model(path)
                if result.verdict != DIFFERENT:
                    return loaded, result
                with self.progress.stage("blame"):
                    blame = self._blame(loaded.path, trace, result, reference)
            if len(self.progress.blamed) == _MAX_BLAMED or blame.rule in skip:
                message = f"{loaded.path.name}: too many rules go wrong; the last: {blame.reason}"
                raise GraphkilnError(Code.VERIFICATION_FAILED, message)
            self.progress.blamed.append(blame)
            skip.add(blame.rule)
            loaded = open_model(loaded.path, self.work, self.options)

    def _optimise(
        self, loaded: Loaded, trace: Trace, path: Path, progress: Progress, *, dump: bool = False
    ) -> None:
        optimiser, options = Optimiser(loaded, trace), self.options
        if dump:
            self._dump(loaded, "0-load")
        for number, name in enumerate(passes.PASSES, 1):
            with progress.stage(name) as record:
                try:
                    optimiser.run_pass(name, passes.PASSES[name])
                except (OSError, MemoryError):
                    raise
                except Exception as error:  # One faulty rule need not cost the user the rest.
                    if not trace.rule:
                        raise
                    raise _RuleCrash(
                        f"it raised {type(error).__name__}: {one_line(error)}"
                    ) from error
                record.nodes = sum(walk.operator_counts(loaded.model).values())
                record.rules = rule_records(trace, name)
            if dump:
                self._dump(loaded, f"{number}-{name}")
            if name == "simplify" and options.patterns:
                with progress.stage("patterns"):
                    progress.patterns = outlining.outline_patterns(loaded.model, options.patterns)
        optimiser.finish(fix_outputs=bool(options.input_shapes))
        if options.fuse_groups:
            with progress.stage("fusion groups"):
                limit = options.max_group_size
                progress.fusion = outlining.outline_groups(loaded.model, limit, self.shapes)
        with progress.stage("save"):
            data_path(path).unlink(missing_ok=True)
            save(loaded.model, path, external=bool(loaded.data_files))

    def _dump(self, loaded: Loaded, name: str) -> None:
        (self.folder / DUMPS).mkdir(exist_ok=True)
        path = self.folder / DUMPS / f"{name}.onnxtxt"
        path.write_text(to_text(loaded.model), encoding="utf-8")

    def _blame(
        self, source: Path, trace: Trace, wrong: Verification, reference: Reference
    ) -> Blame:
        """Bisect over the firings for the first one after which the model is wrong."""
        good, bad = -1, len(trace.firings)
        while bad - good > 1:
            middle = (good + bad) // 2
            result = self._check_prefix(source, trace.skip, middle, reference)
            if result.verdict == DIFFERENT:
                bad, wrong = middle, result
            else:
                good = middle
        if bad == 0:
            message = f"{source.name}: the result is wrong before any rule fires: {wrong.reason}"
            raise GraphkilnError(Code.VERIFICATION_FAILED, message)
        rule, tensor = trace.firings[bad - 1]
        return Blame(rule=rule, owner="graphkiln", tensor=tensor, reason=wrong.reason or "")

    def _check_prefix(
        self, source: Path, skip: Collection[str], firings: int, reference: Reference
    ) -> Verification:
        path = self.work / "prefix.onnx"
        loaded = open_model(source, self.work, self.options)
        self._optimise(loaded, Trace(skip, firings), path, Progress())
        return reference.check_model(path)
