"""The manual's commands and code run as it shows them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from planner import catalog
from tests.helpers import ROOT

PAGES = ["README.md", *(f"docs/{name}.md" for name in ("getting-started", "cli", "search", "verify", "ops"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_commands_and_code_run(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    lines = [re.sub(r"^pip install .* && ", "", line) for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [["sh", "-c", line] for line in lines if not line.startswith("pytest")]
    commands += [[sys.executable, "-c", code] for code in ["".join(blocks(page, "python"))] if code]
    assert commands
    for command in commands:
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, (command, result.stderr)


def test_the_op_table_is_the_registrys():
    assert (ROOT / "docs/op-table.md").read_text() == catalog.markdown()


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings], (
                page,
                anchor,
            )
