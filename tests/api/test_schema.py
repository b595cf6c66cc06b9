"""Requests generated from the service's own OpenAPI document."""

import subprocess
import sys

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_schemathesis_finds_no_server_error_and_no_undocumented_answer(serve, tmp_path):
    url = str(serve().http.base_url.join("/openapi.json"))
    options = f"--checks {CHECKS} --phases examples,fuzzing --max-examples 5 --seed 1 --suppress-health-check all"
    command = [sys.executable, "-m", "schemathesis.cli", "run", url, *options.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "passed" in result.stdout
