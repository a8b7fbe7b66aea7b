from dataclasses import replace

import pytest

import graphkiln
from graphkiln.report import Verification
from graphkiln.search.candidates import CandidateBuilder
from tests.backend.native.libraries import host_isa
from tests.graphs import normal, write


@pytest.mark.parametrize("is_plain_verified", [True, False])
def test_kernels_go_if_that_makes_the_session_verified(tmp_path, monkeypatch, is_plain_verified):
    host_isa()
    check, lost = CandidateBuilder.check, Verification(verdict="unverified", reason="it is noise")

    def doubting(builder, candidate, **options):
        checked = check(builder, candidate, **options)
        is_judged = is_plain_verified and not candidate.recipe.native
        return checked if is_judged else replace(checked, result=lost)

    monkeypatch.setattr(CandidateBuilder, "check", doubting)
    text = "g (float[N,16] x) => (float[N,16] y) { y = MatMul (x, w) }"
    report = graphkiln.compile(write(tmp_path / "m.onnx", text, w=normal(16, 16)), tmp_path / "out")
    if is_plain_verified:
        assert (report.summary.verdict, report.native.kernels) == ("verified", [])
        assert report.native.reason == "with them it cannot be verified: it is noise"
    else:
        assert (report.summary.verdict, len(report.native.kernels)) == ("unverified", 1)
