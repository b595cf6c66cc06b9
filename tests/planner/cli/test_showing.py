import json

import pytest
from typer.testing import CliRunner

import planner
from examples.llama import llama
from planner.cli import build_app
from tests.browser import HOSTILE
from tests.helpers import graph, op, parameter, run_cli, tensor
from tests.planner.report.plans import hostile, megatron, mlp


@pytest.fixture
def run(tmp_path):
    """Runs a command; plans among its arguments become files."""

    def argument(index, value):
        if isinstance(value, dict):
            (tmp_path / f"{index}.json").write_text(json.dumps(value))
        return str(tmp_path / f"{index}.json" if isinstance(value, dict) else value)

    return lambda *given: CliRunner().invoke(
        build_app(), [argument(*each) for each in enumerate(given)], catch_exceptions=False
    )


def test_llama_70b_fits_one_screen(run):
    plan = planner.propagate(llama("70b", "megatron", loss=True), train=True, mesh="dp=8,tp=8")
    text = run("explain", plan).stdout
    assert len(text.splitlines()) <= 120
    assert "layers.0-79.o_proj.weight" in text and "row-parallel over tp" in text


def test_so_does_a_model_in_which_nothing_repeats(run):
    tensors = [parameter(f"w{i}", [512 + i, 513 + i], [0, -1]) for i in range(60)]
    ops = [op("matmul", f"x{i} w{i}", f"x{i + 1}") | {"module": f"m{i}"} for i in range(60)]
    text = run("explain", planner.propagate(graph([2, 2], [tensor("x0", [8, 512]), *tensors], ops))).stdout
    assert len(text.splitlines()) <= 120 and "and 36 more" in text


def test_a_long_chain_keeps_its_ends(run):
    text = run("explain", megatron(12), "layers.11.down_proj").stdout
    assert "input_ids" in text and "more steps" in text and "Planned again" in text


def test_json(run):
    assert json.loads(run("explain", mlp(), "--json").stdout)["summary"] == mlp()["summary"]
    assert json.loads(run("explain", mlp(), "y", "--json").stdout)["reshards"][0]["to"] == "[dp,_]"
    assert json.loads(run("diff", mlp(), mlp(), "--json").stdout)["placements"] == []


def test_diff_fails_only_when_asked_and_worse(run):
    good, bad = mlp(), mlp(w1=None)
    assert run("diff", good, bad).exit_code == 0
    assert run("diff", good, good, "--fail-over", "0%").exit_code == 0
    failed = run("diff", good, bad, "--fail-over", "5%")
    assert failed.exit_code == 1 and "Failed: peak memory grew" in failed.stdout


@pytest.mark.parametrize("limit", ["lots", "-5%", "nan", "0.05", ""])
def test_a_limit_that_is_no_clear_percentage(run, limit):
    with pytest.raises(planner.PlannerError, match="5%"):
        run("diff", mlp(), mlp(), "--fail-over", limit)


def test_names_stay_text(run):
    plan = hostile()
    for arguments in (["explain", plan], ["explain", plan, HOSTILE], ["diff", mlp(), plan]):
        text = run(*arguments).stdout
        assert ascii(HOSTILE)[1:-1] in text and not {"\x1b", "\u202e"} & set(text)


def test_report_writes_a_page(run, tmp_path):
    run("report", mlp(), "-o", tmp_path / "plan.html")
    assert "Forward pass on 8 x h100" in (tmp_path / "plan.html").read_text(encoding="utf-8")


def test_a_graph_is_refused_and_nothing_is_written(tmp_path):
    result = run_cli("report", "examples/mlp.json", "-o", tmp_path / "plan.html")
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "planner propagate" in result.stderr
