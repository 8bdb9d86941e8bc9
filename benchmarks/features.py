"""Every feature through the command line and through Python, at a usual size and at ten times that.

The command's time and peak are of a fresh process. The Python time is of a later call in one
process, so it leaves out the imports. The rows with traced modules, record and check need torch.
"""

import argparse
import os
import subprocess
import sys
from contextlib import chdir
from tempfile import TemporaryDirectory

from workloads import FEATURES

STARTS = (["--help"], ["estimate", "pytorch_tie_trap"], ["run", "weight_sharing"])
CLOCKS = {
    "wall": "time.perf_counter()",
    "cpu": "time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])",
}
# A small parent starts the command, since a child inherits the peak.
COMMAND_TIMER = """
import resource, subprocess, sys, time
start = {clock}
ran = subprocess.run([sys.executable, "-m", "pipesim", *sys.argv[1:]], capture_output=True)
assert ran.returncode < 2 and b"Traceback" not in ran.stderr, ran.stderr.decode()
print({clock} - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000)
"""
PYTHON_TIMER = """
import os, pipesim, resource, runpy, sys, tempfile, time
for folder, statement in zip(sys.argv[1::2], sys.argv[2::2]):
    os.chdir(folder)
    start = {clock}
    exec(statement)
    print({clock} - start)
"""


def figures(timer, clock, arguments):
    command = [sys.executable, "-c", timer.format(clock=CLOCKS[clock]), *arguments]
    return [float(each) for each in subprocess.check_output(command).split()]


def measure(feature, clock):
    """The command's seconds, Python's seconds and the command's megabytes, each at both sizes."""
    commands, calls = [], []
    with TemporaryDirectory() as usual, TemporaryDirectory() as large:
        for folder, scale in ((usual, 1), (large, 10)):
            with chdir(folder):
                arguments, statement = feature(scale)
                commands.append(figures(COMMAND_TIMER, clock, arguments))
            calls += [folder, statement]
        _, *python_s = figures(PYTHON_TIMER, clock, calls[:2] + calls)
    command_s, megabytes = zip(*commands, strict=True)
    return command_s, python_s, megabytes


def main(words, clock):
    def is_chosen(name):
        return not words or any(word in name for word in words)

    for arguments in STARTS if is_chosen("start") else ():
        best_s = min(figures(COMMAND_TIMER, clock, arguments)[0] for _ in range(5))
        print(f"pipesim {' '.join(arguments)}: {best_s:.2f} s")
    print("| Feature | Command, s | Python, s | Peak, MB | Python's growth |")
    print("|---|---|---|---|---|")
    for name in filter(is_chosen, FEATURES):
        _, (usual_s, large_s), _ = pairs = measure(FEATURES[name], clock)
        forms = zip(pairs, (".2f", ".3f", ".0f"), strict=True)
        cells = " | ".join(f"{usual:{form}} / {large:{form}}" for (usual, large), form in forms)
        print(f"| {name} | {cells} | {large_s / usual_s:.1f}x |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="Only the rows with one of these, or `start`.")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine.")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    main(options.words, options.clock)
