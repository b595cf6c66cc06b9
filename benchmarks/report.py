"""How long `explain` is and how large and quick the report is, for Llama-3-70B's training step.

python benchmarks/report.py [--screenshot docs/report.png]
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

import planner
from planner.cli import screens
from planner.report import explain, render

CONFIG = Path(__file__).parent.parent / "examples/llama-3-70b/config.json"
PINS = [
    "input_ids=dp,_",
    "*_proj.weight=tp,dp",
    "*o_proj.weight=dp,tp",
    "*down_proj.weight=dp,tp",
    "*embed_tokens.weight=tp,dp",
    "lm_head.weight=tp,dp",
]
OPTIONS = {"mesh": "dp=8,tp=8", "dim": "batch=8,sequence=4096", "recompute": "full", "regather": True}


def open_page(browser, file):
    """The page once its graph is drawn, the seconds that took, and the CPU seconds of its main thread."""
    page = browser.new_page(viewport={"width": 1360, "height": 1088})
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})
    start = time.perf_counter()
    page.goto(file.as_uri())
    page.wait_for_selector(".row")
    seconds = time.perf_counter() - start
    metrics = {each["name"]: each["value"] for each in session.send("Performance.getMetrics")["metrics"]}
    return page, seconds, metrics["TaskDuration"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--screenshot", type=Path, help="also save a picture of the report")
    screenshot = parser.parse_args().screenshot

    plan = planner.propagate(CONFIG, train=True, pin=PINS, **OPTIONS)
    print(f"{len(plan['ops']):,} ops; explain prints {len(list(screens.overview(explain(plan))))} lines")
    start = time.process_time()
    html = render(plan)
    print(f"the report is {len(html.encode()) / 1e6:.1f} MB, made in {time.process_time() - start:.1f} CPU s")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        file = Path(folder, "plan.html")
        file.write_text(html, encoding="utf-8")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(3):
            page, seconds, busy = open_page(browser, file)
            print(f"usable after {seconds:.2f} s, with {busy:.2f} CPU s on the page's main thread")
        if screenshot:
            page.fill("#find", "model.layers.0.mlp.down_proj.weight")
            page.press("#find", "Enter")
            page.fill("#find", "")
            page.locator("#find").blur()
            page.screenshot(path=screenshot)


if __name__ == "__main__":
    main()
