"""Serving's speed beside 1F1B written plainly in SimPy, and how it grows with the requests.

usage: serving.py PLAIN_SIMPY.py     a module with one_f_one_b(devices, micro_batches)
"""

import runpy
import sys
import tracemalloc
from functools import partial

from engine import cpu_seconds

import pipesim

LOADS = {"2 a second": {}, "all at once": {"serving.rate": None, "serving.length_spread": 0.5}}


def estimate(changes):
    return pipesim.estimate(pipesim.load("serve_llama", changes))


def main(baseline_path):
    plain_s = cpu_seconds(partial(runpy.run_path(baseline_path)["one_f_one_b"], 64, 1024), 3)
    for engine in ("vllm", "sglang", "tensorrt-llm"):
        time_s = cpu_seconds(partial(estimate, {"runtime.framework": engine}))
        print(
            f"{engine}: {1e3 * time_s:.0f} ms, {time_s / plain_s:.2f} of plain SimPy (goal: 0.25)"
        )
    for name, load in LOADS.items():
        for requests in (1000, 10_000, 100_000):
            work = partial(estimate, load | {"serving.requests": requests})
            time_s = cpu_seconds(work, 1)
            tracemalloc.start()
            work()
            peak_bytes = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            each = f"{1e6 * time_s / requests:.0f} us and {peak_bytes / requests:.0f} B each"
            print(f"{requests:7,} requests, {name}: {time_s:.2f} s, {each}")


if __name__ == "__main__":
    main(sys.argv[1])
