"""Files that are damaged, too large, or hold ops with no rule."""

import json
import random
import sys

import onnx
import pytest

import planner
from planner.importers.onnx import original

MLP = """(float[n, 4] x) => (float[] y) {
    shape = Shape(x) rows = Slice(shape, zero, one) to = Concat<axis=0>(rows, rest)
    h = Gemm<transB=1>(x, w, b) r = Reshape(h, to) t = Transpose<perm=[0, 2, 1]>(r)
    y = Softmax<axis=1>(t) }"""
WEIGHTS = {"w": (64, 4), "b": (64,), "zero": [0], "one": [1], "rest": [2, -1]}


def refusal(path, **options):
    with pytest.raises(planner.PlannerError) as caught:
        planner.propagate(path, mesh="2", **options)
    return f"{caught.value.code}: {caught.value.message}"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "not an ONNX model"),
    ],
)
def test_what_is_no_model_is_named(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    assert cause in refusal(tmp_path / "m.onnx")


def test_a_file_cut_anywhere_in_its_graph_is_said_to_be(write):
    path = write(MLP, **WEIGHTS)
    whole = path.read_bytes()
    for length in range(1, len(whole) - 40, 7):
        path.write_bytes(whole[:length])
        assert "cut off" in refusal(path)


def test_a_missing_or_huge_file_is_refused_unread(tmp_path):
    assert "No such file" in refusal(tmp_path / "m.onnx")
    with open(tmp_path / "m.onnx", "wb") as file:
        file.truncate(2**31)
    assert refusal(tmp_path / "m.onnx").startswith("too_large")


def test_damaged_bytes_give_a_graph_or_a_clear_error(write):
    path, rng, codes = write(MLP, **WEIGHTS | {"w": (4, 4), "b": (4,)}), random.Random(0), set()
    whole = path.read_bytes()
    for _ in range(600):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.randrange(256)
        path.write_bytes(damaged)
        try:
            json.dumps(planner.load(path), allow_nan=False)
        except planner.PlannerError as error:
            codes.add(error.code)
    assert {"bad_file", "undefined_tensor", "bad_dtype"} <= codes


def test_external_data_is_for_verify_alone(write):
    path = write(MLP, **WEIGHTS)
    inline = planner.load(path)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin", size_threshold=200)
    plan = planner.propagate(path, mesh="tp=2", dim="n=4", pin="w=tp,_")
    assert planner.verify(plan, model=path)["ok"]
    path.with_name("weights.bin").unlink()
    assert planner.load(path) == inline
    with pytest.raises(planner.PlannerError, match="external data file beside it"):
        planner.verify(plan, model=path)


def test_a_missing_runtime_gives_its_install_command(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(planner.PlannerError, match=r"pip install 'spmd-planner\[onnxruntime\]'"):
        original(write(MLP, **WEIGHTS))


@pytest.mark.parametrize(
    ("node", "op_type"),
    [
        ("y = local.relu(x)", "local::relu"),
        ("y = local.Relu(x)", "local::Relu"),
        ("y = relu(x)", "onnx::relu"),
        ("y = Sigmoid<steepness=2.0>(x)", "onnx::Sigmoid"),
        ("y = Reshape(x, shape)", "onnx::Reshape"),
    ],
)
def test_a_node_with_no_rule_runs_replicated_and_is_never_taken_for_another(write, node, op_type):
    path = write(f"(float[4, 4] x, int64[2] shape) => (float[4, 4] y) {{ {node} }}")
    plan = planner.propagate(path, mesh="dp=2", pin="x=dp,_")
    assert [op["type"] for op in plan["ops"]] == [op_type]
    assert plan["summary"]["collectives"] == {"all_gather": 1}
    assert op_type in plan["warnings"][0]["message"]
    assert op_type in refusal(path, strict=True)


def test_onnx_infers_the_shapes_that_the_file_leaves_out(write):
    tensors = planner.load(write("(float[n, 3, 3] x) => (float[] y) { d = Det(x) y = Relu(d) }"))["tensors"]
    assert tensors[1] == {"name": "d", "shape": ["n"], "dtype": "float32"}


def test_a_branch_on_data_reads_what_its_branches_read(write):
    text = """(bool c, float[4] x) => (float[] y) { h = Relu(x)
        y = If(c) <then_branch = a () => (float[] p) { p = Neg(h) },
                   else_branch = b () => (float[] q) { q = Abs(h) }> }"""
    assert [(op["type"], op["inputs"]) for op in planner.load(write(text))["ops"]] == [
        ("relu", ["x"]),
        ("onnx::If", ["c", "h"]),
    ]


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("h = Sofmax(x)", "nearest op with a rule is 'Softmax'"),
        ("h = Relu(later)", "undefined_tensor: node 'h' (Relu)"),
        ("h = Relu(x) h = Neg(x)", "two_writers"),
        ("h = Concat(x, x)", "'axis' is missing"),
        ("h = MatMul(x, x)", "shape_mismatch: node 'h' (MatMul)"),
        ("h = Cast<to=8>(x)", "no element type for ONNX's STRING"),
    ],
)
def test_a_bad_node_is_named(write, node, cause):
    assert cause in refusal(write(f"(float[4, 3] x) => (float[] y) {{ {node} y = Relu(h) }}"))


def test_calls_without_end_are_refused(write):
    def model(last):
        bodies = [f"h = local.F{i + 1}(x) y = local.F{i + 1}(h)" for i in range(25)] + [last]
        head = '<domain: "local", opset_import: ["" : 17, "local" : 1]>'
        functions = [f"{head} F{i} (x) => (y) {{ {body} }}" for i, body in enumerate(bodies)]
        return write("(float[4] x) => (float[] y) { y = local.F0(x) }" + "\n".join(functions))

    assert refusal(model("y = Relu(x)")).startswith("too_large")
    assert refusal(model("y = local.F0(x)")).startswith("cycle")
