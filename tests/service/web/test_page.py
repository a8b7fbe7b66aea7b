"""The service's page, in Chromium."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

import graphkiln
from tests import decoder
from tests.service import models
from tests.service.auth.test_access import new_key
from tests.service.harness import Service, environment, outside_redis

MARKUP = "<img src=x onerror=alert(1)></script><b>"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("page")) as running:
        yield running


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def drop(page, *paths):
    """Drag files from the disk, through the browser's own input pipeline."""
    page.locator(".drop").scroll_into_view_if_needed()
    box = page.locator(".drop").bounding_box()
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    session = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        event = {"type": kind, "x": box["x"] + 20, "y": box["y"] + 20, "data": data}
        session.send("Input.dispatchDragEvent", event)
    expect(page.get_by_role("cell").get_by_text("model", exact=True)).to_be_visible()


def download(page, text):
    with page.expect_download() as started:
        page.get_by_role("link", name=text).click()
    return Path(started.value.path())


def is_verified(page):
    expect(page.locator(".figure").first).to_contain_text("Verified")


def test_from_dropping_files_to_a_bundle_that_runs(page, service, tmp_path):
    (tmp_path / "mödel 1.onnx").write_bytes(models.external("w.bin"))
    (tmp_path / "w.bin").write_bytes(models.WEIGHTS.tobytes())
    np.savez(tmp_path / "it's, a;.npz", x=(x := np.ones((2, 4), "f")))
    page.goto(service.rest_url)
    drop(page, *tmp_path.iterdir())
    page.get_by_label("Threads").fill("1")
    page.get_by_label("Fix input shapes").fill("2x4")
    page.get_by_text("More options").click()
    page.get_by_label("graphkiln's own kernels").uncheck()
    page.get_by_label("Fail if the verdict is unverified").check()
    page.get_by_label("Opset").fill("18")
    page.get_by_label("Any other option").fill('{"skip": ["fuse_matmul_add"], "dump_ir": true}')
    button(page, "Compile").click()
    is_verified(page)
    expect(page.locator(".figure").nth(1)).to_contain_text(re.compile("a run|the host was busy"))
    expect(page.locator(".graph[data-ready]")).to_be_visible()

    zipfile.ZipFile(download(page, "Download bundle")).extractall(tmp_path / "out")
    (y,) = graphkiln.load_session(tmp_path / "out").run(None, {"x": x})
    np.testing.assert_allclose(y, x @ models.WEIGHTS, rtol=1e-5)
    assert (
        download(page, "Download graph").read_bytes() == (tmp_path / "out/model.onnx").read_bytes()
    )

    # Each set of lines makes the very same request, and so is a hit.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    hits = service.metric("graphkiln_compile_requests_total", cache="hit")
    spelled = {"curl": '"native":false', "CLI": "--no-native", "Python": "native=False"}
    for language, runner in {"curl": "bash", "CLI": "bash", "Python": sys.executable}.items():
        button(page, language).click()
        button(page, "Copy").click()
        expect(button(page, "Copied")).to_be_visible()
        lines = page.evaluate("navigator.clipboard.readText()")
        assert spelled[language] in lines
        subprocess.run([runner, "-c", lines], cwd=tmp_path, env=environment(PATH=path), check=True)
    assert service.metric("graphkiln_compile_requests_total", cache="hit") == hits + 3
    assert zipfile.is_zipfile(tmp_path / "bundle.zip")

    page.get_by_role("link", name="Compile", exact=True).click()
    expect(page.get_by_label("graphkiln's own kernels")).not_to_be_checked()
    expect(page.get_by_label("Run the result against")).to_be_checked()
    expect(page.get_by_label("Opset")).to_have_value("18")


def test_a_folder_with_its_data_below_it(page, service, tmp_path):
    (tmp_path / "repo/onnx/data").mkdir(parents=True)
    (tmp_path / "repo/config.json").write_text("{}")
    (tmp_path / "repo/model.safetensors").write_bytes(b"other weights")
    (tmp_path / "repo/onnx/data/model.onnx").write_bytes(b"deeper")
    (tmp_path / "repo/onnx/a.onnx").write_bytes(b"another")
    (tmp_path / "repo/onnx/model.onnx").write_bytes(models.external("data/w.bin"))
    (tmp_path / "repo/onnx/data/w.bin").write_bytes(models.WEIGHTS.tobytes())
    page.goto(service.rest_url)
    drop(page, tmp_path / "repo")
    button(page, "Compile").click()
    is_verified(page)


def test_a_folder_of_graphs_with_a_decoder(page, service, tmp_path):
    source = decoder.write_folder(tmp_path / "the folder")
    (source / "credentials.json").write_text("{}")
    page.goto(service.rest_url)
    page.locator("input[webkitdirectory]").set_input_files(source)
    expect(page.get_by_text("scorer.onnx").first).to_be_visible()
    expect(page.get_by_role("row", name="credentials.json")).to_contain_text("suggests a secret")
    button(page, "Compile").click()
    is_verified(page)
    expect(page.get_by_role("cell", name="Decoding, with 64 tokens in the cache")).to_be_visible()
    expect(page.get_by_text("4 × past_key_values.* [1, 2, 64, 16]").first).to_be_visible()  # noqa: RUF001
    button(page, "scorer").click()
    expect(page.get_by_text("Tokens a second")).to_have_count(0)
    zipfile.ZipFile(download(page, "Download bundle")).extractall(tmp_path / "out")
    assert (tmp_path / "out/files/1_Pooling/config.json").is_file()
    session = graphkiln.load_session(tmp_path / "out", model="decoder")
    decoder.assert_like_original(session, source, "decoder")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for language in ("curl", "CLI"):
        button(page, language).click()
        lines = page.get_by_label("The lines to copy").inner_text()
        assert "credentials" not in lines
        subprocess.run(["bash", "-ec", lines], cwd=tmp_path, env=environment(PATH=path), check=True)
    assert json.loads((tmp_path / "done.json").read_text())["state"] == "succeeded"
    assert (tmp_path / "bundle/scorer.onnx").is_file()


def test_the_example_by_keyboard_and_the_other_pages(page, service):
    page.goto(service.rest_url)
    expect(button(page, "Try the example")).to_be_visible()
    for _ in range(12):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.textContent") == "Try the example":
            break
    page.keyboard.press("Enter")
    is_verified(page)
    page.get_by_label("A name for the model").fill("digits")
    page.keyboard.press("Enter")
    expect(page.get_by_text("/v2/models/digits/infer")).to_be_visible()
    for name, text in {
        "Recent": "example.onnx",
        "Workers": "cpu:generic",
        "Cache": "digits",
        "API": "POST /v1/compilations?wait=",
    }.items():
        page.get_by_role("link", name=name, exact=True).press("Enter")
        expect(page.get_by_role("cell").get_by_text(text, exact=True)).to_be_visible()


def test_stages_are_live_and_a_compile_can_be_cancelled(page, service, tmp_path):
    (tmp_path / "m.onnx").write_bytes(models.endless())
    page.goto(service.rest_url)
    drop(page, tmp_path / "m.onnx")
    button(page, "Compile").click()
    expect(page.locator(".steps li").last).to_have_text("run original")
    button(page, "Cancel").click()
    expect(page.get_by_role("heading", name="Cancelled")).to_be_visible()


def test_errors_name_their_cause(page, service, tmp_path):
    page.goto(service.rest_url)
    button(page, "Compile").click()
    expect(page.get_by_role("alert")).to_contain_text("Choose a model first")
    with zipfile.ZipFile(tmp_path / "weights.pt", "w") as archive:
        archive.writestr("archive/data.pkl", bytes(100_000))
    (tmp_path / "config.json").write_text("{}")
    drop(page, tmp_path)
    page.get_by_label("Error to allow").fill("0.02")
    page.get_by_label("Fix input shapes").fill("x=1,3")
    button(page, "Compile").click()
    expect(page.get_by_role("alert")).to_contain_text("NAME:SIZES")
    page.get_by_label("Fix input shapes").fill("")
    button(page, "Compile").click()
    expect(page.get_by_role("alert")).to_contain_text("weights.pt: this is a PyTorch file")
    page.goto(f"{service.rest_url}/#/compilations/{'0' * 32}")
    expect(page.get_by_role("alert")).to_contain_text("never existed")


def test_an_error_budget_needs_no_number_format(page, service):
    page.goto(service.rest_url)
    page.get_by_label("Error to allow").fill("0.02")
    page.get_by_text("More options").click()
    page.get_by_label("Error metrics").fill("cosine, y:0:kl")
    button(page, "CLI").click()
    lines = page.locator("pre")
    expect(lines).to_contain_text(
        re.compile(r"--max-error 0.02\W+--error-metric cosine\W+--error-metric '?y:0:kl'?$")
    )
    button(page, "Python").click()
    expect(lines).to_contain_text('error_metric=["cosine", "y:0:kl"]')
    expect(lines).not_to_contain_text("precision")


def test_names_are_text(page, service):
    model = onnx.load_from_string(models.small())
    model.graph.node[1].name = model.graph.node[1].output[0] = model.graph.output[0].name = MARKUP
    form = {"files": {"model": ("m", model.SerializeToString())}, "data": {"label": MARKUP}}
    service.http.post("/v1/compilations?wait=100", **form)
    page.goto(f"{service.rest_url}/#/recent")
    page.get_by_role("link", name=MARKUP).click()
    expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()
    page.get_by_label("Search the graph").fill("onerror")
    expect(page.locator(".details")).to_contain_text(MARKUP)
    assert page.locator("main img, main b").count() == 0


def test_empty_states_and_a_service_that_has_gone(page, tmp_path):
    with outside_redis() as (url, _), Service(tmp_path, "--workers", 0, "--redis-url", url) as idle:
        for place, text in {
            "": "No worker",
            "recent": "Nothing has been",
            "workers": "No worker",
            "cache": "No session has a name",
        }.items():
            page.goto(f"{idle.rest_url}/#/{place}")
            expect(page.locator("main")).to_contain_text(text)
    page.get_by_role("link", name="Recent").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


def test_a_key_is_asked_for_and_used(page, tmp_path):
    key = new_key(tmp_path, "red")
    with Service(tmp_path) as closed:
        page.goto(closed.rest_url)
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("not valid")
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        button(page, "Try the example").click()
        is_verified(page)
        report = json.loads(zipfile.ZipFile(download(page, "Download bundle")).read("report.json"))
        assert report["summary"]["verdict"] == "verified"
        assert key not in page.content()
