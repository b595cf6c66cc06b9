import json
import re

import pytest
from onnx import TensorProto, helper
from playwright.sync_api import expect

import planner
from tests.browser import HOSTILE, SHOWN, browser, page  # noqa: F401


@pytest.fixture
def visit(page, serve):  # noqa: F811
    def visit(**settings):
        page.goto(str(serve(**settings).http.base_url))
        return page

    return visit


def upload(form, name, data):
    form.set_input_files("#model", {"name": name, "mimeType": "application/octet-stream", "buffer": data})


def download(form, text):
    with form.expect_download() as started:
        form.click(f"text={text}")
    return started.value.path().read_text(encoding="utf-8")


def onnx_matmul():
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 8]) for name in "xy")
    weight = helper.make_tensor("w", TensorProto.FLOAT, [8, 8], [0.5] * 64)
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    return helper.make_model(helper.make_graph(nodes, "matmul", [x], [y], [weight])).SerializeToString()


def test_every_example_that_the_page_offers_can_be_planned(client):
    examples = json.loads(re.search(r'id="examples">(.*?)</script>', client.get("/").text)[1])
    assert "mlp" in examples
    for text in examples.values():
        assert client.post("/v1/propagate", content=text).status_code == 200


def test_upload_plan_follow_a_reshard_and_download(visit, tmp_path):
    form = visit()
    (tmp_path / "model.onnx").write_bytes(onnx_matmul())
    form.set_input_files("#model", tmp_path / "model.onnx")
    expect(form.locator("#loaded")).to_contain_text("1 op")
    form.fill("#mesh", "dp=2,tp=4")
    form.fill("#dim", "batch=16")
    form.fill("#pin", "x=_,dp+tp\n\nw=dp+tp,_\n")
    form.click("button[value=propagate]")

    report = form.frame_locator("#report")
    report.locator(".row", has_text="matmul").click()
    expect(report.locator("#inspector h2")).to_have_text("y")
    report.locator("#inspector button", has_text="all_reduce").click()
    report.locator("#inspector .chain button").first.click()
    expect(report.locator("figcaption")).to_have_text("Device 0 holds [:, 0:1]")

    options = {"mesh": "dp=2,tp=4", "dim": "batch=16", "pin": ["x=_,dp+tp", "w=dp+tp,_"]}
    assert json.loads(download(form, "Download plan")) == planner.propagate(tmp_path / "model.onnx", **options)
    assert "Forward pass on 8 x h100" in download(form, "Download report")


def test_errors_appear_beside_their_fields(visit):
    form = visit(api_key="sesame")
    form.select_option("#example", "mlp")
    expect(form.locator("#key-error")).to_contain_text("API key")
    form.fill("#key", "sesame")
    form.click("button[value=auto]")
    expect(form.frame_locator("#report").locator("#subtitle")).to_contain_text("searched")

    for field, value in {"mesh": "dp=two", "dim": "bach=3", "pin": "nothing=dp", "memory": "1KiB"}.items():
        before = form.input_value(f"#{field}")
        form.fill(f"#{field}", value)
        form.click("button[value=auto]")
        expect(form.locator(".error:visible")).to_have_id(f"{field}-error")
        expect(form.locator(f"#{field}")).to_be_focused()
        expect(form.locator("#downloads")).to_be_hidden()
        form.fill(f"#{field}", before)

    upload(form, f"{HOSTILE}.onnx", b"no model")
    expect(form.locator(".error:visible")).to_have_id("model-error")
    expect(form.locator("#loaded")).to_have_text(f"{SHOWN}.onnx")
    assert form.locator("img").count() == 0
