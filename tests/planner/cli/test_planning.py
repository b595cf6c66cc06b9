import json
import os

import pytest

import planner
from tests.helpers import ROOT, run_cli


@pytest.mark.parametrize(
    ("example", "expected"), [("mlp", "1 all_reduce"), ("llama_block", "2 all_reduce"), ("conflict", "1 all_to_all")]
)
def test_the_summary_of_each_example_fits_a_screen(example, expected):
    lines = run_cli("propagate", f"examples/{example}.json").stdout.splitlines()
    assert f"Collectives  {expected};" in lines[2]
    assert len(lines) <= 24


@pytest.mark.parametrize("command", ["propagate", "auto"])
def test_the_same_input_gives_the_same_bytes_under_any_hash_seed(command):
    arguments = [command, "examples/llama_block.json", "--train", "--json"]
    first, second = (run_cli(*arguments, env={**os.environ, "PYTHONHASHSEED": seed}).stdout for seed in "12")
    assert first == second
    assert json.loads(first) == getattr(planner, command)(ROOT / "examples/llama_block.json", train=True)


def test_bad_input_exits_with_2_and_leaves_the_old_file(tmp_path):
    (tmp_path / "plan.json").write_text("old")
    result = run_cli("propagate", "-", "-o", tmp_path / "plan.json", "--json", input='{"ops": [],}')
    assert (result.returncode, (tmp_path / "plan.json").read_text()) == (2, "old")
    assert json.loads(result.stdout)["error"]["message"] in result.stderr


def test_a_wrong_plan_exits_with_1():
    plan = planner.propagate(ROOT / "examples/conflict.json") | {"reshards": []}
    result = run_cli("verify", "-", input=json.dumps(plan))
    assert result.returncode == 1
    assert "Op 'join' reads 'columns'" in result.stdout


def test_infer_goes_on_after_a_refused_line():
    good = json.dumps({"op": "relu", "mesh": [2], "inputs": [{"shape": [4], "dims_mapping": [0]}]})
    answers = run_cli("infer", "-", input=f"{good}\nnonsense\n\n{good}\n").stdout.splitlines()
    assert [next(iter(json.loads(line))) for line in answers] == ["inputs", "error", "inputs"]


def test_a_converted_graph_gives_the_same_plan():
    converted = json.loads(run_cli("convert", "examples/llama_block.json").stdout)
    assert planner.propagate(converted) == planner.propagate(ROOT / "examples/llama_block.json")


def test_names_stay_text_in_the_summary():
    name = "[red]\x1b[2J"
    model = json.loads((ROOT / "examples/conflict.json").read_text().replace('"columns"', json.dumps(name)))
    output = run_cli("propagate", "-", input=json.dumps(model)).stdout
    assert "[red]\\x1b[2J" in output
    assert "\x1b" not in output
