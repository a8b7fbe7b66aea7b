"""Show which of a bundle's sessions opens on this host, and that it gives the builder's answers."""

from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort

from graphkiln.runtime.answers import Answers
from graphkiln.runtime.host import host_isa
from graphkiln.runtime.manifest import Manifest, digest_of, invalid_bundle
from graphkiln.runtime.session import choose


@dataclass(frozen=True, kw_only=True)
class Check:
    """What `load_session` does here."""

    verdict: str
    """`verified`, `different`, or `unverified` if there are no answers for some output."""
    reason: str | None
    tests: int
    isa: str
    onnxruntime: str
    graphs: list[str]
    provider: str
    is_native: bool
    is_portable: bool
    passed_over: list[str]
    """Why no faster session opens."""


def check(
    bundle: Path,
    *,
    model: str | None = None,
    threads: int | None,
    fallback: bool,
    native: bool,
    digests: bool = True,
) -> Check:
    """Open the bundle as `load_session` does with these arguments, and run its tests."""
    manifest = Manifest.read(bundle, model)
    files = manifest.files if digests else {}
    if manifest.is_pretrained:  # Its configurations are the application's to edit.
        specs = [manifest.fallback, *(spec for each in manifest.faster for spec in each.all_specs)]
        own = {*manifest.files_of(specs), manifest.answers}
        files = {path: digest for path, digest in files.items() if path in own}
    for path, digest in files.items():
        # A deployment may keep only the files that it opens; `choose` misses any of those.
        if (bundle / path).is_file() and digest_of(bundle / path) != digest:
            raise invalid_bundle(bundle, f"{path} is cut short or was changed")
    choice = choose(bundle, threads, model=model, fallback=fallback, native=native)
    answers = Answers.of(bundle, manifest)
    fault = answers.difference(choice.session, is_portable=choice.entry is None)
    return Check(
        verdict="different" if fault else "unverified" if answers.reason else "verified",
        reason=fault or answers.reason,
        tests=len(answers.tests),
        isa=host_isa(),
        onnxruntime=ort.__version__,
        graphs=[spec.model for spec in choice.specs],
        provider=choice.specs[0].providers[0],
        is_native=any(spec.library for spec in choice.specs),
        is_portable=choice.entry is None,
        passed_over=[reason for _, reasons in choice.passed_over for reason in reasons],
    )
