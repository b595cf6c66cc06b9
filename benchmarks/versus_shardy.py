"""A whole `POST /v1/propagate` on loopback, beside Shardy's propagation pass alone.

python -m benchmarks.versus_shardy
"""

import json
import socket
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx

from benchmarks.shardy_llama import lowered, propagation_seconds
from examples.llama import llama

REPEATS = 7


@contextmanager
def service():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "planner", "serve", "--port", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    address, uncompressed = f"http://127.0.0.1:{port}", {"Accept-Encoding": "identity"}
    with (
        subprocess.Popen(command, **quiet) as server,
        httpx.Client(base_url=address, headers=uncompressed, timeout=60, trust_env=False) as client,
    ):
        try:
            for _ in range(300):
                with suppress(httpx.TransportError):
                    client.get("/healthz")
                    break
                time.sleep(0.1)
            yield client
        finally:
            server.terminate()


def request_seconds(client, graph, train):
    body, start = json.dumps(graph), time.perf_counter()
    response = client.post("/v1/propagate", content=body, params={"train": train}).raise_for_status()
    return time.perf_counter() - start, len(response.json()["ops"])


def main():
    print("| Layers | Step | Shardy's ops | Ours | Shardy | Our request | Ratio |\n|---|---|---|---|---|---|---|")
    with service() as client:
        for _ in range(4):  # every worker imports its modules on its first request
            request_seconds(client, llama("tiny", "megatron", loss=True), True)
        for layers in (32, 80):
            for train in (False, True):
                text, their_ops = lowered(layers, train)
                theirs, ours = [], []
                for turn in range(REPEATS):  # in turns, each time with sizes that the service has not seen
                    graph = llama(pins="megatron", layers=layers, loss=train, sequence=2048 + 8 * turn + layers * 8)
                    theirs.append(propagation_seconds(text))
                    seconds, our_ops = request_seconds(client, graph, train)
                    ours.append(seconds)
                a, b = statistics.median(theirs), statistics.median(ours)
                step = "training" if train else "forward"
                print(
                    f"| {layers} | {step} | {their_ops:,} | {our_ops:,}"
                    f" | {a * 1e3:.0f} ms | {b * 1e3:.0f} ms | {a / b:.1f} |"
                )


if __name__ == "__main__":
    main()
