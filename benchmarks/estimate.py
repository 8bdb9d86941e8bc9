"""How long an estimate takes: GPT-3, the slowest measured run, and growing data parallelism."""

import sys
from functools import partial
from pathlib import Path
from timeit import repeat

import pipesim


def least_ms(scenario: pipesim.Scenario, repeats: int = 10) -> float:
    pipesim.estimate(scenario)
    return 1e3 * min(repeat(partial(pipesim.estimate, scenario), number=1, repeat=repeats))


def main() -> None:
    gpt3 = pipesim.load("gpt3_175b")
    alone_ms = least_ms(gpt3)
    print(f"gpt3_175b: {alone_ms:.1f} ms (goal: 20)")
    for replicas in (2, 16, 256):
        time_ms = least_ms(pipesim.load(gpt3, {"parallel.data": replicas}))
        print(f"  on {64 * replicas:6,} devices: {time_ms:.1f} ms, {time_ms / alone_ms:.2f} times")
    sys.path.append(str(Path(__file__).parents[1]))
    from tools.fitting.measured import read_runs

    runs = read_runs(Path(__file__).parent / "measurements")
    time_ms, name = max((least_ms(run.scenario, 2), f"{run.source} {run.name}") for run in runs)
    print(f"slowest of {len(runs)} measured runs, {name}: {time_ms:.0f} ms (goal: 300)")


if __name__ == "__main__":
    main()
