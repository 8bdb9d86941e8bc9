"""The logs of Megatron and torchtitan: the settings that they print, and the steps that they time.

Whatever a launcher puts before each line, such as a rank or a time, is passed over.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from statistics import median
from typing import Any, Literal, TextIO

from pipesim import limits
from pipesim.errors import ScenarioError
from pipesim.importing.text import opened, visible

FrameworkName = Literal["megatron", "torchtitan"]

_LINE_CHARACTERS = 2**16
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_EDGE = re.compile(r"--- (end of )?arguments ---")
_ARGUMENT = re.compile(r"(?:^|[\s:\]])([A-Za-z_]\w*)\s+(?:\.+(?:\s|$)|(?<=\w{48} ))(.*)")
_FIRST_ARGUMENT = re.compile(r"\b(?:account_for_\w+|accumulate_allreduce_\w+|adam_beta1) \.{3}")
_VOCAB = re.compile(r"padded vocab \(size: (\d{1,9})\)")
_NUMBER = r"(\d{1,12}(?:\.\d+)?)"
_ITERATION = re.compile(rf"elapsed time per iteration \((ms|s)\):\s+{_NUMBER}")
_BATCH = re.compile(r"global batch size:\s+(\d{1,9})")
_MEMORY = re.compile(rf"\| max allocated: {_NUMBER}")
_TOKENS = re.compile(r"(?<!validate )step: +(\d+) .{0,200} tps: (\d[\d,]{0,12})")
_MESH = re.compile(
    r"Building device mesh with parallelism: "
    + " ".join(rf"{axis}=(\d{{1,7}})," for axis in ("pp", "dp_replicate", "dp_shard", "cp", "tp"))
)
_CUT_FIGURE = re.compile(r"(?:iteration \(m?s\)|max allocated|tps):\s+[\d.,]+\Z")
"""A log that was copied while the job wrote it may end in the middle of a number."""
_JSON_START = re.compile(r"(Running with configs:|\]\s+json =) (\{.*)")
_JSON_LINE = re.compile(
    r'(?:^|\s|(?<=[\]:]))((?:".*|[\[{]|[\]}],?|-?\d[\d.e+-]*,?|(?:true|false|null),?))$'
)
_OF_INTEREST = re.compile(r"arguments -|vocab|allocated|tps|mesh|configs:|json =|\.\.\.")
# Iteration 1 is logged too, and stays in the mean of the first interval.
_WARM_UP_LINES = 2


@dataclass
class LoggedRun:
    """One start of a job. A log that was appended to has several."""

    file: Path
    framework: FrameworkName = "megatron"
    settings: dict[str, Any] = field(default_factory=dict)
    deepspeed: dict[str, Any] | None = None
    devices: int | None = None
    vocab: int | None = None
    steps: list[tuple[float, int | None]] = field(default_factory=list)
    """Megatron's seconds for a step, and its global batch size."""
    tokens_per_s: dict[str, int] = field(default_factory=dict)
    """torchtitan's, for each device. By step, since several ranks may log one."""
    peak_memory_bytes: int = 0
    lacks_last_arguments: bool = False
    """Megatron prints its arguments by name, so `world_size` is among the last."""

    @property
    def is_timed(self) -> bool:
        return max(len(self.steps), len(self.tokens_per_s)) > _WARM_UP_LINES

    def step_time_s(self, global_size: int, tokens_per_device: float) -> float | None:
        """The median after warm-up. Steps of a batch size that still ramps up do not count."""
        steps = self.steps[_WARM_UP_LINES:]
        times_s = [time_s for time_s, size in steps if size in (None, global_size)]
        rates = [*self.tokens_per_s.values()][_WARM_UP_LINES:]
        times_s += [tokens_per_device / rate for rate in rates if rate]
        return round(median(times_s), 4) if times_s else None


def read_runs(path: Path) -> list[LoggedRun]:
    """Empty if the file is no log. Steps before any settings are a run with none."""
    runs, in_arguments = [LoggedRun(path)], False
    with opened(path) as text:
        lines = (visible(_COLOUR.sub("", line)).rstrip() for line in _raw_lines(text, path))
        for line in lines:
            if "elapsed time" in line and _read_figures(runs[-1], line):  # most of a long log
                continue
            if not (in_arguments or _OF_INTEREST.search(line)):
                continue
            if not in_arguments and _FIRST_ARGUMENT.search(line):  # pasted without its heading
                in_arguments = True
                runs.append(LoggedRun(path))
            if edge := _EDGE.search(line):
                in_arguments = not edge[1]
                runs += [LoggedRun(path)] * in_arguments
            elif start := _JSON_START.search(line):
                _read_config(runs, start, lines)
            elif not _read_figures(runs[-1], line) and in_arguments:
                if argument := _ARGUMENT.search(line):
                    runs[-1].settings.setdefault(argument[1], argument[2].strip())
                    runs[-1].lacks_last_arguments = "world_size" not in runs[-1].settings
                in_arguments = len(runs[-1].settings) < limits.EXPANDED_NODES
    return [run for run in runs if run.settings or run.steps or run.tokens_per_s]


def _raw_lines(text: TextIO, path: Path) -> Iterator[str]:
    size = 0
    while line := text.readline(_LINE_CHARACTERS):
        if (size := size + len(line)) > limits.LOG_BYTES:
            message = f"{path} is larger than the limit of {limits.LOG_BYTES:,} bytes."
            raise ScenarioError(f"{message} Its start is enough: cut it with `head`.")
        if line.endswith("\n") or not _CUT_FIGURE.search(line):
            yield line


def _read_figures(run: LoggedRun, line: str) -> bool:
    if found := _ITERATION.search(line):
        size = _BATCH.search(line)
        time_s = float(found[2]) / (1000 if found[1] == "ms" else 1)
        run.steps.append((time_s, int(size[1]) if size else None))
    elif found := _MEMORY.search(line):
        peaks = (round(float(each) * 2**20) for each in _MEMORY.findall(line))
        run.peak_memory_bytes = max(run.peak_memory_bytes, *peaks)
    elif found := _VOCAB.search(line):
        run.vocab = int(found[1])
    elif found := _TOKENS.search(line):
        run.tokens_per_s[found[1]] = int(found[2].replace(",", ""))
    elif found := _MESH.search(line):
        run.devices = prod(map(int, found.groups()))
    return bool(found)


def _read_config(runs: list[LoggedRun], start: re.Match[str], lines: Iterator[str]) -> None:
    config = _json(start[2], lines, start.string[: start.start()])
    if "json" in start[1]:
        runs[-1].deepspeed = config
    elif config is None:
        message = "the config that this log prints is cut short, or mixed with another rank's."
        raise ScenarioError(f"{message} Give one rank's log.", file=str(runs[-1].file))
    elif config != runs[-1].settings or runs[-1].tokens_per_s:  # not just another rank's copy
        runs.append(LoggedRun(runs[-1].file, "torchtitan", config))


def _json(first: str, lines: Iterable[str], prefix: str) -> dict[str, Any] | None:
    """An indented object, each line of which may have a prefix. Other ranks' lines are skipped."""
    rank = re.search(r"\[(?:rank|default)\d+\]|^ *\d+: ", prefix)
    parts, depth = [first], 1
    for line in [] if first.endswith("}") else lines:
        if (rank and rank[0] not in line) or not (found := _JSON_LINE.search(line)):
            continue
        parts.append(found[1])
        depth += found[1].endswith(("{", "[")) - found[1].startswith(("}", "]"))
        if not depth or len(parts) > limits.EXPANDED_NODES:
            break
    try:
        config: dict[str, Any] = json.loads("".join(parts))
    except (ValueError, RecursionError):
        return None
    return config
