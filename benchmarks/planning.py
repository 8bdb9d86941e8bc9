"""How long `pipesim.plan` takes, and how near its lower bound is to its plan.

    python benchmarks/planning.py [CASE...]

Each case runs in a fresh process, whose time includes importing pipesim.
"""

import json
import resource
import subprocess
import sys
from time import perf_counter

GOAL_GAP = 0.1

GPT3 = {"family": "gpt2", "layers": 96, "hidden": 12288, "heads": 96, "vocab": 51200, "tied": True}
LLAMA_405B = {"family": "llama", "layers": 126, "hidden": 16384, "heads": 128, "kv_heads": 8}
LLAMA_405B |= {"ffn": 53248, "vocab": 128256, "tied": False}
TRAINING = {"training": {"optimizer": "adamw"}, "runtime": {"framework": "megatron"}}
GPT3_ON_64 = TRAINING | {
    "model": {"transformer": GPT3, "dtype": "fp16"},
    "batch": {"global_size": 64, "seq": 2048},
    "hardware": {"device": "a100-80gb", "count": 64, "network": "1600 Gb/s"},
}
LLAMA_ON_16384 = TRAINING | {
    "model": {"transformer": LLAMA_405B, "dtype": "bf16"},
    "batch": {"global_size": 2048, "seq": 8192},
    "hardware": {"device": "h100-sxm", "count": 16384, "network": "3200 Gb/s"},
}
DEEPSEEK_ON_1024 = TRAINING | {
    "model": {"huggingface": {"model_type": "deepseek_v3"}, "dtype": "bf16"},
    "batch": {"global_size": 8192, "seq": 4096},
    "hardware": {"device": "h100-sxm", "count": 1024, "network": "3200 Gb/s"},
}
DEEPSEEK_IN_FP8 = DEEPSEEK_ON_1024 | {
    "model": DEEPSEEK_ON_1024["model"] | {"matmul_dtype": "fp8"},
    "batch": {"global_size": 15360, "seq": 4096},
}
MIXTRAL_ON_64 = TRAINING | {
    "model": {"huggingface": {"model_type": "mixtral"}, "dtype": "bf16"},
    "batch": {"global_size": 256, "seq": 4096},
    "hardware": {"device": "h100-sxm", "count": 64, "network": "3200 Gb/s"},
}
CASES = {  # each with its goal in seconds
    "llama-8b": ("plan_llama", 5),
    "gpt3": (GPT3_ON_64, 10),
    "gpt3-any-schedule": (GPT3_ON_64 | {"runtime": {}}, 10),
    "gpt3-pytorch": (GPT3_ON_64 | {"runtime": {"framework": "pytorch"}}, 10),
    "llama-405b": (LLAMA_ON_16384, 60),
    "llama-405b-any-schedule": (LLAMA_ON_16384 | {"runtime": {}}, 60),
    "mixtral": (MIXTRAL_ON_64, 10),
    "deepseek": (DEEPSEEK_ON_1024, 15),
    "deepseek-fp8": (DEEPSEEK_IN_FP8, 15),
    "deepseek-any-schedule": (DEEPSEEK_ON_1024 | {"runtime": {}}, 15),
    "deepseek-torchtitan": (DEEPSEEK_ON_1024 | {"runtime": {"framework": "torchtitan"}}, 15),
}


def measure(case: str) -> None:
    started_s = perf_counter()
    import pipesim

    result = pipesim.plan(CASES[case][0])
    wall_s = perf_counter() - started_s
    users = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    peaks_mb = [resource.getrusage(each).ru_maxrss * 1024 / 1e6 for each in users]
    gap = result.plans[0].step_time_s / result.lower_bound_s - 1
    print(json.dumps([wall_s, peaks_mb, vars(result.effort), gap]))


def report(case: str) -> None:
    output = subprocess.check_output([sys.executable, __file__, "--measure", case])
    wall_s, (own_mb, worker_mb), effort, gap = json.loads(output)
    print(f"{case}: {wall_s:.1f} s (goal {CASES[case][1]} s), {own_mb:.0f} MB", end="")
    print(f", and {worker_mb:.0f} MB in the largest child process" if worker_mb else "")
    print("  " + ", ".join(f"{name} {count:,}" for name, count in effort.items()))
    print(f"  the plan is at most {gap:.1%} slower than the optimum (goal {GOAL_GAP:.0%})")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(sys.argv[2])
    else:
        for each in sys.argv[1:] or CASES:
            report(each)
