"""Many clients against `planner serve` on loopback: are the answers right, and does memory stay flat?

    python benchmarks/load.py [--clients 32] [--seconds 60]

Each answer is compared with the library's for the same request. Exits 1 if one differs.
"""

import argparse
import http.client
import itertools
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlencode

import psutil

import planner
from planner.model.documents import dumps

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from llama import llama


def workload():
    """Requests with their right answers: Llamas of several depths, meshes and batches, and a few searches."""
    requests = []
    for layers, mesh, batch in itertools.product((2, 8, 32), ("dp=2,tp=4", "dp=4,tp=8"), (8, 64)):
        graph = llama(pins="megatron", layers=layers, batch=batch)
        for command in ("propagate", "auto") if layers == 2 else ("propagate",):
            options = {"mesh": mesh, "train": batch == 8}
            right = dumps(getattr(planner, command)(graph, **options)).encode()
            requests.append((f"/v1/{command}?{urlencode(options)}", json.dumps(graph), right))
    return requests


def ask(port, path, body=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request("POST" if body else "GET", path, body)
        response = connection.getresponse()
        return response, response.read()


def client(port, requests, end):
    outcomes = Counter()
    for path, body, right in itertools.cycle(requests):
        if time.monotonic() > end:
            break
        response, answer = ask(port, path, body)
        if response.status == 503 and json.loads(answer)["error"]["code"] == "busy":
            outcomes["busy"] += 1
            time.sleep(float(response.headers["Retry-After"]))
        else:
            outcomes["right" if (response.status, answer) == (200, right) else "wrong"] += 1
    return outcomes


def watch(port, server, end):
    """The health check's latencies in ms, and the memory of the service and its workers in MB."""
    latencies, memory = [], []
    while time.monotonic() < end:
        start = time.perf_counter()
        assert ask(port, "/healthz")[0].status == 200
        latencies.append((time.perf_counter() - start) * 1e3)
        memory.append(sum(process.memory_info().rss for process in (server, *server.children())) / 1e6)
        time.sleep(0.1)
    return latencies, memory


def start_server():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "planner", "serve", "--host", "127.0.0.1", "--port", str(port)]
    server = psutil.Popen(command, stdout=subprocess.DEVNULL, env={**os.environ, "PLANNER_API_KEY": ""})
    while server.poll() is None:
        with suppress(ConnectionError):
            ask(port, "/healthz")
            return server, port
        time.sleep(0.1)
    sys.exit("The server did not start.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    requests = workload()
    server, port = start_server()
    try:
        end = time.monotonic() + arguments.seconds
        with ThreadPoolExecutor(arguments.clients) as threads:
            turns = (i % len(requests) for i in range(arguments.clients))
            clients = [threads.submit(client, port, requests[i:] + requests[:i], end) for i in turns]
            latencies, memory = watch(port, server, end)
        outcomes = sum((each.result() for each in clients), Counter())
    finally:
        server.terminate()
        server.wait()
    quarters = (memory[i * len(memory) // 4 : (i + 1) * len(memory) // 4] for i in range(4))
    print(f"answers: {outcomes['right']} right, {outcomes['busy']} busy (503), {outcomes['wrong']} wrong")
    print(f"/healthz: median {statistics.median(latencies):.1f} ms, slowest {max(latencies):.1f} ms")
    print("memory, median of each quarter:", ", ".join(f"{statistics.median(q):.0f}" for q in quarters), "MB")
    sys.exit(bool(outcomes["wrong"]))


if __name__ == "__main__":
    main()
