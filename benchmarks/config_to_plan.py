"""Time and memory from Llama-3-70B's config.json to a training plan, in a fresh process.

python benchmarks/config_to_plan.py [CONFIG]
"""

import json
import resource
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "llama-3-70b" / "config.json"
MOST_SECONDS, MOST_BYTES = 60, 2e9
PINS = [
    "input_ids=dp,_",
    *(f"*.{name}_proj.weight=tp,dp" for name in ("q", "k", "v", "gate", "up")),
    *(f"*.{name}_proj.weight=dp,tp" for name in ("o", "down")),
]


def main() -> int:
    config = sys.argv[1] if len(sys.argv) > 1 else EXAMPLE
    with tempfile.TemporaryDirectory() as folder:
        plan = Path(folder, "plan.json")
        command = [Path(sysconfig.get_path("scripts"), "planner"), "propagate", config, "--train", "-o", plan]
        command += ["--mesh=dp=8,tp=8", "--dim=batch=8", "--dim=sequence=4096", *(f"--pin={p}" for p in PINS)]
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start
        ops = len(json.loads(plan.read_text())["ops"])
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{ops} ops: {seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} CPU s, {peak / 1e9:.2f} GB")
    return int(seconds > MOST_SECONDS or peak > MOST_BYTES)


if __name__ == "__main__":
    raise SystemExit(main())
