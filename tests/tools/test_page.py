"""`graphkiln inspect --html`, opened from the disk."""

import re
import subprocess

import onnx
import pytest
from playwright.sync_api import expect

import graphkiln
from graphkiln.tools.inspection import inspect
from graphkiln.tools.page import render
from tests.graphs import parse, write
from tests.mixes import SEARCH
from tests.service.harness import GRAPHKILN
from tests.service.web.test_page import MARKUP


def show(page, source):
    file = source.with_name("report.html")
    subprocess.run([*GRAPHKILN, "inspect", source, "--html", file], check=True)
    page.goto(file.as_uri())
    expect(page.locator(".graph[data-ready]")).to_be_visible()


def picture(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    return page.locator("canvas").evaluate("(canvas) => canvas.toDataURL()")


def test_a_bundle_in_light_and_dark(page, digits, tmp_path):
    graphkiln.compile(digits, tmp_path / "out", threads=1)  # Its race holds up on a busy host.
    page.emulate_media(color_scheme="dark")
    show(page, tmp_path / "out")
    expect(page.locator(".figure")).to_contain_text(["Verified", "a run", "kB", "from 19"])
    for title in ("Operators before", "Rules that", "Time by phase", "Time by operator", "Memory"):
        card = page.locator(".card", has=page.get_by_role("heading", name=title))
        expect(card.locator(".bar i, .area path").first).to_be_attached()
    dark = picture(page), page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.get_by_role("button", name="Light").click()
    assert picture(page) != dark[0]
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != dark[1]
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_the_native_share_and_why_the_rest_is_not_native(page, digits, tmp_path):
    native = graphkiln.compile(digits, tmp_path / "out").native
    show(page, tmp_path / "out")
    card = page.locator(".card", has=page.get_by_role("heading", name="Native kernels"))
    share = re.match(r"([\d.]+)% of the session's time", card.locator(".note").inner_text())
    assert float(share[1]) == pytest.approx(100 * native.share, abs=0.51)
    rows = (table.locator("tbody tr").first for table in card.locator("table").all())
    library, kernels, others = rows
    expect(library).to_have_text(f"{native.libraries[0].isa}verified")
    expect(kernels).to_contain_text(native.kernels[0].name)
    expect(others).to_contain_text(native.others[0].operator)
    expect(others).to_contain_text(native.others[0].reason)

    graphkiln.compile(digits, tmp_path / "out", measure=False)
    show(page, tmp_path / "out")
    expect(card).to_contain_text("It was not profiled")
    graphkiln.compile(digits, tmp_path / "out", native=False)
    show(page, tmp_path / "out")
    expect(card).to_have_text("Native kernelsThere are none: they are switched off.")


def test_a_graph_of_4000_nodes_can_be_searched_panned_and_zoomed(page, tmp_path):
    blocks = (
        f"a{i} = Sin(x{i}) b{i} = Mul(a{i}, mask) c{i} = Softmax(b{i}) x{i + 1} = Add(c{i}, x{i})"
        for i in range(1000)
    )
    model = parse(f"g (float[4] x0, float[4] mask) => (float[4] x1000) {{ {' '.join(blocks)} }}")
    model.graph.node[3002].name = model.producer_name = MARKUP
    onnx.save(model, tmp_path / "m.onnx")
    show(page, tmp_path / "m.onnx")
    page.get_by_label("Search the graph").fill("softmax")
    page.keyboard.press("Shift+Enter")
    expect(page.get_by_role("status")).to_have_text("1,000 of 1,000")
    page.get_by_label("Search the graph").fill("onerror")
    expect(page.locator(".details")).to_contain_text(f"SoftmaxName{MARKUP}Tensorc750: float[4]")
    assert page.locator("main img, main b").count() == 0

    canvas, seen = page.locator("canvas"), {picture(page)}
    for key in ("ArrowDown", "+", "0"):
        canvas.press(key)
        seen.add(picture(page))
    assert len(seen) == 4
    canvas.press("n")
    canvas.press("Escape")
    canvas.click()  # That node is now in the middle.
    expect(page.locator(".details")).to_contain_text("x751")


def test_speed_is_plotted_against_error(page, tmp_path):
    model = write(tmp_path / "m.onnx", "g (float[2] x) => (float[2] y) { y = Neg(x) }")
    graphkiln.compile(model, tmp_path / "out", measure=False, native=False)
    found = inspect(tmp_path / "out", drawn=True)
    found.report.precision = SEARCH
    (tmp_path / "report.html").write_text(render(found), encoding="utf-8")
    page.set_viewport_size({"width": 380, "height": 700})
    page.goto((tmp_path / "report.html").as_uri())
    plot = page.get_by_role("img", name="The chosen mix runs 2.00× at an error of 0.005")  # noqa: RUF001

    def places(selector, attribute):
        return [float(each.get_attribute(attribute)[:-1]) for each in plot.locator(selector).all()]

    # The axes are of five decades from 1e-5, and from 0 to 4 times as fast.
    assert places("circle.estimated", "cx") == [20, 58.06, 80]
    assert places("circle.estimated", "cy") == [62.5, 70, 25]
    assert places("line.budget", "x1") == [60]
    assert places("circle.chosen", "cx") + places("circle.chosen", "cy") == [53.98, 50]
    card = page.locator(".card", has=plot)
    expect(card).to_contain_text("on generated inputs only")
    expect(card.locator("tbody td:last-child")).to_have_text(
        ["Estimated", "Chosen", "Estimated", "Estimated", "Rejected: it does not run"]
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
