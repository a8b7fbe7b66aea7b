"""What a user meets on the page: refusals, choices that must not get lost, and results.

Each test runs at a phone's width and at a desktop's. At each, the tests share one service and two
results, and the last one clears the cache.
"""

import json
import re

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

from graphkiln.ir import carried, folders
from graphkiln.options import DECLARED
from tests.graphs import parse
from tests.service import models
from tests.service.harness import Service
from tests.service.web.test_page import MARKUP, button, drop

LONG = f"{'a_very_long_name_' * 8}ö.onnx"
PHONE, DESKTOP = {"width": 390, "height": 800}, {"width": 1280, "height": 800}


@pytest.fixture(scope="module", params=[PHONE, DESKTOP], ids=["phone", "desktop"])
def size(request):
    return request.param


@pytest.fixture(autouse=True)
def screen(page, size):
    page.set_viewport_size(size)


@pytest.fixture(scope="module")
def service(tmp_path_factory, size):
    with Service(tmp_path_factory.mktemp("journeys")) as running:
        yield running


def compiled(service, name, content, **options):
    form = {"files": {"model": (name, content)}, "data": {"options": json.dumps(options)}}
    return service.http.post("/v1/compilations?wait=300", **form).json()


@pytest.fixture(scope="module")
def results(service):
    """The first keeps its kernels whatever a race would say. The second has a race."""
    model = parse(
        """g (float[n,32] x) => (float[n,2] y, int64[n,2] i) <int64[1] k = {2}> {
            a = MatMul(x, w)  b = Relu(a)  c = MatMul(b, v)  d = Softmax(c)  y, i = TopK(d, k)
        }"""
    )
    for name, values in zip("wv", np.random.default_rng(0).random((2, 32, 32), "f"), strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(values - 0.5, name))
    content = model.SerializeToString()
    return (
        compiled(service, LONG, content, measure=False, input_shapes={"x": [8, 32]}),
        compiled(service, LONG, content, native=False, threads=1),
    )


def open_result(page, service, result):
    page.goto(f"{service.rest_url}/#/compilations/{result['id']}")
    expect(page.locator(".graph[data-ready]")).to_be_visible()


def go(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def choose(page, **files):
    chosen = [{"name": n, "mimeType": "", "buffer": content} for n, content in files.items()]
    page.locator("input[multiple]").set_input_files(chosen)
    expect(page.get_by_role("cell").get_by_text(next(iter(files)), exact=True)).to_be_visible()


def refusal(page, label):
    return page.locator(".field:has(> .refusal)", has=page.get_by_label(label)).get_by_role("alert")


def card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title))


def assert_fits(page):
    """Nothing lies beyond the screen, or beyond the box that would scroll it."""
    overflowing = "[...document.querySelectorAll('html, .scroll, .figure')]"
    overflowing += ".filter((e) => e.scrollWidth > e.clientWidth).map((e) => e.innerText)"
    assert page.evaluate(overflowing) == []


def test_each_refusal_stands_beside_its_field(page, service):
    page.goto(service.rest_url)
    choose(page, **{"m.onnx": b"never sent"})
    page.get_by_text("More options").click()
    page.get_by_label("Number format").select_option("int8")
    page.get_by_text("More options").click()
    button(page, "Compile").click()
    expect(refusal(page, "Number format")).to_contain_text("This needs “Error to allow”")
    expect(refusal(page, "Number format")).to_be_in_viewport()

    wrong = {
        "Error to allow, such as 0.02 or 2%": ("5", "less than 1"),
        "Threads": ("many", "integer"),
        "Verify at these shapes": ("x:1 x:2", "x is given twice"),
        "Nodes to pin": ("Conv", "NAME=VALUE"),
        "Any other option": ('{"tunne": true}', "unknown option 'tunne'"),
    }
    for label, (text, _) in wrong.items():
        page.get_by_label(label).fill(text)
    page.get_by_text("More options").click()
    button(page, "Compile").click()
    for label, (_, reason) in wrong.items():
        expect(refusal(page, label)).to_contain_text(reason)
        expect(refusal(page, label)).to_be_visible()
    assert_fits(page)
    page.get_by_label("Any other option").fill('{"threads": 2}')
    button(page, "Compile").click()
    expect(refusal(page, "Any other option")).to_contain_text("given in its own field too")


def test_every_option_has_a_field_and_a_reload_keeps_them(page, service):
    page.goto(service.rest_url)
    choose(page, **{"m.onnx": b"", "a.npz": b""})
    names = page.locator("form [name]").evaluate_all("(all) => all.map((each) => each.name)")
    assert DECLARED.keys() - names == {"emit", "patterns"}
    page.get_by_text("More options").click()
    page.get_by_label("Error to allow").fill("2%")
    page.get_by_label("Nodes to pin").fill("Conv=cpu, Add = cpu")
    page.get_by_label("Let nodes back off").uncheck()
    page.reload()
    expect(page.get_by_text("Choose them again: m.onnx, a.npz")).to_be_visible()
    button(page, "CLI").click()
    for words in ("--max-error 2%", "--place Conv=cpu", "--place Add=cpu", "--no-fallback"):
        expect(page.locator("pre")).to_contain_text(words)


def test_no_file_goes_without_a_word(page, service, tmp_path):
    page.goto(service.rest_url)
    choose(page, **{"wrong.pt": b"", "a.npz": b"", "b.npz": b""})
    choose(page, **{"m.onnx": b"", "config.json": b'{"nodes": 3}', "p.yaml": b"patterns:\n- 1"})
    expect(page.get_by_text("has taken the place of wrong.pt.")).to_be_visible()
    expect(page.get_by_role("cell", name=re.compile(r"sample \d+$"))).to_have_count(2)
    # An error about a sample gives its number.
    for number, name in enumerate(("a.npz", "b.npz"), 1):
        expect(page.get_by_role("row", name=name)).to_contain_text(f"sample {number}")
    expect(page.get_by_role("row", name="config.json")).to_contain_text("holds no patterns")
    button(page, "Compile").click()
    expect(page.locator(".chooser").get_by_role("alert")).to_contain_text("p.yaml")
    page.once("dialog", lambda asked: asked.dismiss())
    button(page, "Try the example").click()
    expect(page.get_by_role("cell").get_by_text("m.onnx", exact=True)).to_be_visible()

    left = {".git": "hidden", "key.pem": "secret", "w.pt": "framework", "README.md": "config.json"}
    (tmp_path / "repo/.git").mkdir(parents=True)
    for name in (".git/a", ".git/b", "key.pem", "w.pt", "README.md", "model.onnx"):
        (tmp_path / "repo" / name).write_text("x")
    pick = page.locator("input[webkitdirectory]").set_input_files
    for give in (lambda folder: drop(page, folder), pick):
        button(page, "Remove all").click()
        give(tmp_path / "repo")
        for name, why in left.items():
            expect(page.get_by_role("row", name=f"repo/{name}")).to_contain_text(why)
            expect(page.locator("pre")).not_to_contain_text(name)


def test_what_lies_in_a_folder_of_secrets_is_not_sent(page, service, tmp_path):
    (tmp_path / "repo/secrets").mkdir(parents=True)
    for name in ("config.json", "password_strength.onnx", "secrets/hub.txt"):
        (tmp_path / "repo" / name).write_text("x")
    page.goto(service.rest_url)
    page.locator("input[webkitdirectory]").set_input_files(tmp_path / "repo")
    expect(page.locator("pre")).to_contain_text("password_strength.onnx")
    assert "suggests a secret" in page.get_by_role("row", name="hub.txt").inner_text()
    assert "hub.txt" not in page.locator("pre").inner_text()
    assert f"/{carried._PRIVATE.pattern}/i" in service.http.get("/assets/files.js").text


def test_a_variant_is_shown_to_be_passed_over(page, service, tmp_path):
    assert f"/{folders._VARIANT.pattern}/i" in service.http.get("/assets/files.js").text
    for name in ("a.onnx", "b.onnx", "b_fp16.onnx"):
        (tmp_path / name).write_text("x")
    page.goto(service.rest_url)
    page.locator("input[webkitdirectory]").set_input_files(tmp_path)
    expect(page.locator("tbody td:nth-child(2)")).to_contain_text(["graph", "graph", "not used"])


def test_an_upload_stays_in_sight_and_ends_with_its_model(page, service):
    held = []
    page.route("**/v1/compilations", lambda route: held.append(route))
    page.goto(service.rest_url)
    choose(page, **{"m.onnx": b"never sent"})
    button(page, "Compile").click()
    banner = page.get_by_role("complementary", name="Upload")
    expect(banner).to_contain_text("m.onnx")
    go(page, "Workers")
    expect(page.get_by_role("heading", name="Workers")).to_be_visible()
    expect(banner.get_by_role("button", name="Cancel")).to_be_in_viewport()
    go(page, "Compile")
    with page.expect_event("requestfailed", lambda sent: sent.method == "POST"):
        button(page, "Remove m.onnx").click()
    expect(banner).to_have_text("The upload was cancelled, as m.onnx is no longer chosen.")

    choose(page, **{"n.onnx": b"no model"})
    with page.expect_request("**/v1/compilations"):
        button(page, "Compile").click()
    go(page, "Workers")
    expect(page.get_by_role("heading", name="Workers")).to_be_visible()
    held[-1].continue_()
    go(page, "See its compile")
    expect(page.get_by_role("heading", name="The compile failed")).to_be_visible()


def test_an_upload_that_is_cancelled_after_its_last_byte_is_not_compiled(page, service):
    """A routed request reports no progress, so the event for the last byte is sent by hand."""
    page.add_init_script(
        """const { send } = XMLHttpRequest.prototype;
        XMLHttpRequest.prototype.send = function (body) {
            send.call(this, body);
            this.upload.dispatchEvent(new ProgressEvent("load"));
        };"""
    )
    held, cancelled = [], []
    page.route("**/v1/compilations", lambda route: held.append(route))
    page.route("**/cancel", lambda route: (cancelled.append(route.request.url), route.fulfill()))
    page.goto(service.rest_url)
    choose(page, **{"m.onnx": b"never sent"})
    with page.expect_request("**/v1/compilations"):
        button(page, "Compile").click()
    button(page, "Cancel").click()
    held[0].fulfill(status=202, json={"id": "accepted"})
    expect(page.get_by_role("complementary")).to_have_text("The upload was cancelled.")
    assert cancelled == [f"{service.rest_url}/v1/compilations/accepted/cancel"]


def test_a_result_shows_its_request_its_regions_and_its_source(page, service, results):
    open_result(page, service, results[0])
    expect(page.locator(".options")).to_contain_text("measure off; input_shapes x [8, 32]")
    button(page, "CLI").click()
    expect(page.get_by_label("The lines to copy")).to_contain_text("--input-shape x:8,32")
    expect(card(page, "What was checked").locator("th")).to_contain_text(["Noise floor"])
    expect(page.get_by_label("Colours")).to_have_value("native")
    page.get_by_label("Search the graph").fill("TopK")
    expect(page.locator(".details")).not_to_contain_text("Kernel")
    page.get_by_label("Search the graph").fill("Relu")
    expect(page.locator(".details")).to_contain_text(re.compile(r"KernelLinear_\w+Native region1"))
    name = (link := page.locator(".details").get_by_text("Linear_")).inner_text()
    link.click()
    expect(page.get_by_role("dialog").locator("pre")).to_contain_text(f"{name}(")
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_have_count(0)


def test_the_time_is_beside_the_originals_and_another_results(page, service, results):
    open_result(page, service, results[1])
    columns = card(page, "Time by operator").locator(".column")
    expect(columns).to_contain_text([re.compile(f"The {x}.*TopK") for x in ("original", "session")])
    timing = service.http.get(f"/v1/compilations/{results[1]['id']}/files/report.json").json()[
        "timing"
    ]
    bars = columns.locator("tr", has_text="The whole run").locator("i").all()
    before, after = (bar.bounding_box()["width"] for bar in bars)
    assert before / after == pytest.approx(timing["original_ms"] / timing["compiled_ms"], rel=0.05)
    go(page, "Compare")
    options = page.get_by_role("row", name="Options").get_by_role("cell")
    expect(options).to_contain_text(["native off; threads 1", "measure off"])
    expect(page.get_by_role("row", name="A run of the original")).to_be_visible()
    assert_fits(page)


def test_a_folder_opens_at_its_worst_graph(page, service, results):
    good = service.http.get(f"/v1/compilations/{results[1]['id']}/files/report.json").json()
    bad = good | {"summary": good["summary"] | {"verdict": "unverified", "speed_up": None}}
    bad["timing"] = good["timing"] | {"is_judged": False}
    folder = bad | {"models": {"first": good, "second": bad}}
    page.route("**/report.json", lambda route: route.fulfill(json=folder))
    open_result(page, service, results[1])
    assert "Unverified" in page.locator(".figure").first.inner_text()
    assert "not judged" in page.get_by_role("row", name="second").inner_text()


def test_a_report_without_the_newer_fields_opens(page, service, results):
    newer = {"options", "is_even", "original_time_by_operator", "source", "kernel", "region"}

    def older(route):
        text = route.fetch().text()
        kept = json.loads(text, object_hook=lambda o: {k: o[k] for k in o if k not in newer})
        route.fulfill(json=kept)

    page.route(re.compile(r"report\.json$|/v1/compilations/\w+$"), older)
    open_result(page, service, results[0])
    card(page, "Native kernels").get_by_role("button").first.click()
    expect(page.get_by_role("dialog")).to_contain_text("does not have its source")


def test_recent_tells_results_apart_and_gives_no_figure_for_noise(page, service, results):
    report = service.http.get(f"/v1/compilations/{results[1]['id']}/files/report.json").json()
    timing = report["timing"]
    is_even = timing["is_judged"] and timing["low"] <= 1 <= timing["high"]
    assert results[1]["summary"]["is_even"] == is_even
    even = results[1] | {"summary": results[1]["summary"] | {"speed_up": 1.29, "is_even": True}}
    listed = {"compilations": [results[0] | {"label": MARKUP}, even]}
    page.route("**/v1/compilations?*", lambda route: route.fulfill(json=listed))
    page.goto(f"{service.rest_url}/#/recent")
    rows = page.locator("tbody tr")
    expect(rows).to_contain_text(["input_shapes x [8, 32]", "native off; threads 1"])
    expect(rows.last.get_by_role("cell").nth(2)).to_have_text("about even")


def test_a_live_name_is_replaced_only_when_asked(page, service, results):
    def bound():
        return service.http.get("/v1/models/live").json()["compilation"]

    service.http.put("/v1/models/live", json={"compilation": results[0]["id"]})
    open_result(page, service, results[1])
    for name in ("a/b", "two words", " ", ".."):
        page.get_by_label("A name for the model").fill(name)
        button(page, "Host").click()
        expect(refusal(page, "A name for the model")).to_contain_text("letters, digits")
    page.get_by_label("A name for the model").fill("live")
    button(page, "Host").click()
    expect(page.get_by_text(f"live has served {LONG}")).to_be_visible()
    assert bound() == results[0]["id"]
    button(page, "Replace it").click()
    expect(page.get_by_text("/v2/models/live/infer")).to_be_visible()
    assert bound() == results[1]["id"]
    go(page, "Cache")
    link = page.get_by_role("row", name="live").get_by_role("link", name=LONG)
    expect(link).to_have_attribute("href", f"#/compilations/{results[1]['id']}")


def test_a_name_that_is_taken_at_the_last_moment_is_kept(page, service, results):
    def take(route):
        service.http.put("/v1/models/late", json={"compilation": results[0]["id"]})
        route.continue_()

    open_result(page, service, results[1])
    page.route("**/v1/models/late", take)
    page.get_by_label("A name for the model").fill("late")
    button(page, "Host").click()
    outcome = card(page, "Host this session").get_by_role("status")
    expect(outcome).not_to_be_empty()
    bound = service.http.get("/v1/models/late").json()["compilation"]
    service.http.delete("/v1/models/late")
    assert bound == results[0]["id"]
    expect(outcome).to_contain_text(f"late has served {LONG}")


def test_every_page_fits_the_screen(page, service, results):
    open_result(page, service, results[0])
    assert_fits(page)
    for name in ("Recent", "Cache", "API"):
        go(page, name)
        expect(page.locator("h1")).to_contain_text(name)
        assert_fits(page)


@pytest.mark.parametrize("is_narrow", [False, True])
def test_the_longest_verdict_fits_on_one_line(page, service, results, size, is_narrow):
    report = service.http.get(f"/v1/compilations/{results[1]['id']}/files/report.json").json()
    report["summary"]["verdict"] = "approximate"
    page.route("**/report.json", lambda route: route.fulfill(json=report))
    if is_narrow:
        page.set_viewport_size(size | {"width": 360 if size == PHONE else 700})
    open_result(page, service, results[1])
    expect(page.locator(".figure").first).to_contain_text("Approximate")
    assert_fits(page)
    go(page, "Compare")
    lines = (
        "e => { const r = new Range(); r.selectNodeContents(e); return r.getClientRects().length }"
    )
    assert page.get_by_role("cell", name="approximate").first.evaluate(lines) == 1


def test_a_pinch_zooms_the_graph(page, service, results):
    open_result(page, service, results[0])
    canvas, touch = page.locator("canvas"), page.context.new_cdp_session(page)
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    scale = "document.querySelector('canvas').getContext('2d').getTransform().a"
    page.wait_for_function(f"() => {scale} !== 1")
    before = page.evaluate(scale)
    for kind, span in ("touchStart", 30), ("touchMove", 45), ("touchMove", 60):
        points = [{"x": x + side * span, "y": y, "id": side + 1} for side in (-1, 1)]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    page.wait_for_function(f"() => Math.abs({scale} / {before} - 2) < 0.05")


def test_downloads_are_named_for_their_result(page, service, results):
    names = set()
    for result in results:
        page.goto("about:blank")
        open_result(page, service, result)
        for text in ("Download graph", "Download bundle"):
            with page.expect_download() as started:
                page.get_by_role("link", name=text).click()
            names.add(started.value.suggested_filename)
    assert len(names) == 4
    assert all(re.fullmatch(r"a_very_long\w+-cpu-\w+-\w{6}\.(onnx|zip)", name) for name in names)
    plain = service.http.get(f"/v1/compilations/{results[0]['id']}/bundle.zip")
    assert plain.headers["content-disposition"] == 'attachment; filename="bundle.zip"'


def test_the_cache_counts_models_and_says_what_has_left_it(page, service, results):
    assert compiled(service, "cyclic.onnx", models.cyclic())["state"] == "failed"
    page.goto(f"{service.rest_url}/#/cache")
    expect(page.locator(".figure").nth(1)).to_have_text("Results2of 1 model")
    open_result(page, service, results[0])
    service.http.delete("/v1/models/live")
    service.http.post("/v1/cache/prune", json={"max_bytes": 0})
    page.get_by_role("link", name="Download bundle").click()
    expect(page.get_by_role("alert")).to_contain_text("has left the cache")
    page.reload()
    expect(page.get_by_role("heading", name="No longer stored")).to_be_visible()
    go(page, "Recent")
    expect(page.get_by_role("cell", name="no longer stored")).to_have_count(2)
    expect(page.get_by_role("link", name=LONG)).to_have_count(0)
