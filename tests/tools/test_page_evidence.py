"""The page says what no test has reached."""

from playwright.sync_api import expect

import graphkiln
from tests.graphs import normal, write
from tests.tools.test_page import show

MODEL = """g (float[2] x) => (float[2] y) <bool never = {0}> {
    y = If (never) <then_branch = t () => (float[2] a) { a = Neg (x) },
                    else_branch = e () => (float[2] b) { b = Abs (x) }> }"""


def test_the_verdict_counts_the_tests_and_the_nodes_that_they_missed(page, tmp_path):
    model = write(tmp_path / "m.onnx", MODEL)
    options = {"samples": [{"x": normal(2)}], "measure": False, "native": False}
    graphkiln.compile(model, tmp_path / "out", **options)
    show(page, tmp_path / "out")
    expect(page.locator(".figure").first).to_contain_text(
        "on 1 sample and 5 generated inputs; no test reached 1 node"
    )
    card = page.locator(".card", has=page.get_by_role("heading", name="What was checked"))
    expect(card).to_contain_text("its condition never holds")
