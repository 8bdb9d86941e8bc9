"""Run a command with the hooks injected, until every rank has recorded its steps."""

import os
import re
import shlex
import signal
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from pipesim.errors import ScenarioError
from pipesim.progress import Progress, silent
from pipesim.recording.hooks.protocol import (
    FOLDER_VARIABLE,
    STACK_FILE,
    STATUS_FILE,
    STEPS_VARIABLE,
    Status,
)
from pipesim.recording.processes import UserProgram, running

Command = str | Sequence[str | os.PathLike[str] | float]

BUSY_TIMEOUT_S, IDLE_TIMEOUT_S = 600.0, 60.0
"""How long a program may go without a step; and without output or CPU time either."""
_IDLE_SHARE = 0.05
"""Of one core. Launchers and gloo poll while they wait."""
_POLL_S, _SURVEY_S, _STACK_S = 0.05, 2.0, 0.3
_OTHER_NODES_S = 10.0
"""Their ranks need this node's until they have recorded their last step too."""
_TAIL_BYTES, _TAIL_LINES = 2**16, 20
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


@dataclass(frozen=True)
class Recorded:
    ranks: int
    steps: int
    """0 if outputs were recorded."""


def words_of(command: Command, role: str) -> list[str]:
    """A string is split as a shell would split it, but no shell ever sees it."""
    try:
        words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
    except ValueError as error:
        raise ScenarioError(f"cannot read {role}'s command: {error}.") from None
    if not words:
        raise ScenarioError(f"{role} has no command. Give one, such as: python train.py")
    return words


def record_into(
    folder: Path,
    words: list[str],
    role: str,
    steps: int,
    timeout_s: float | None,
    progress: Progress = silent,
) -> Recorded:
    """`role` is what messages call the program. `folder` gets files only if all goes well."""
    with tempfile.TemporaryDirectory(prefix=".recording-", dir=folder) as scratch:
        watch = _Watch(Path(scratch).resolve(), words, role, steps)
        watch.run(timeout_s, progress)
        return watch.collect(folder)


class _Activity:
    """Tells a program that is slow from one that is stuck: it prints, or it uses the CPU."""

    def __init__(self, program: UserProgram, log: Path):
        self._program, self._log = program, log
        self._active_s = self._surveyed_s = time.monotonic()
        self._cpu_s, self._log_bytes = 0.0, 0

    def last_seen_s(self, now_s: float) -> float:
        if (elapsed_s := now_s - self._surveyed_s) > _SURVEY_S:
            cpu_s, log_bytes = self._program.cpu_s(), self._log.stat().st_size
            if log_bytes != self._log_bytes or cpu_s - self._cpu_s > _IDLE_SHARE * elapsed_s:
                self._active_s = now_s
            self._surveyed_s, self._cpu_s, self._log_bytes = now_s, cpu_s, log_bytes
        return self._active_s


class _Watch:
    """Follows one program through its ranks' status files, and says what went wrong."""

    def __init__(self, scratch: Path, words: list[str], role: str, steps: int):
        self._scratch, self._words, self._role, self._steps = scratch, words, role, steps
        self._log = scratch / "output.log"

    def _environment(self) -> dict[str, str]:
        paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
        return dict(os.environ) | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
            "TORCHDYNAMO_DISABLE": "1",  # torch.compile would trace into the hooks
            FOLDER_VARIABLE: str(self._scratch),
            STEPS_VARIABLE: str(self._steps),
        }

    def run(self, timeout_s: float | None, progress: Progress) -> None:
        try:
            with running(self._words, self._environment(), self._log) as program:
                self._wait(program, timeout_s, progress)
        except OSError as error:
            if error.filename != self._words[0]:
                raise
            hint = "Commands get no shell: for variables, write env NAME=VALUE COMMAND."
            hint = hint if "=" in self._words[0] else "Is its environment active?"
            message = f"cannot start {self._role}, {self._words[0]!r}: {error.strerror}. {hint}"
            raise ScenarioError(message) from None

    def _wait(self, program: UserProgram, timeout_s: float | None, progress: Progress) -> None:
        advanced_s, recorded = time.monotonic(), 0
        activity = _Activity(program, self._log)
        while (exit_status := program.exit_status) is None:
            ranks, now_s = list(self._ranks().values()), time.monotonic()
            if _are_done(ranks):
                if len(ranks) < ranks[0].world_size:
                    time.sleep(_OTHER_NODES_S)
                return
            progress(f"recording {self._role}", max([0, *(r.steps for r in ranks)]), self._steps)
            if (count := sum(rank.steps + rank.calls for rank in ranks)) != recorded:
                recorded, advanced_s = count, now_s
            active_s = max(advanced_s, activity.last_seen_s(now_s))
            is_idle = timeout_s is None and now_s - active_s > IDLE_TIMEOUT_S
            if is_idle or now_s - advanced_s > (timeout_s or BUSY_TIMEOUT_S):
                if not self._has_all_steps():
                    self._fail_as_hung(program, now_s - (active_s if is_idle else advanced_s))
                return
            time.sleep(_POLL_S)
        if exit_status and not self._has_all_steps():
            if exit_status < 0:
                self._fail(f"crashed with the signal {signal.strsignal(-exit_status)!r}.")
            self._fail(f"crashed with exit status {exit_status}.")

    def _processes(self) -> dict[Path, Status]:
        """Those that have imported torch, oldest first."""
        files = sorted(self._scratch.glob(f"*/{STATUS_FILE}"))
        return {file.parent: Status.read(file.parent) for file in files}

    def _ranks(self) -> dict[Path, Status]:
        """The workers: not torchrun, nor a parent that only tries the model before it spawns."""
        active = {
            folder: status
            for folder, status in self._processes().items()
            if status.has_run_forward or status.has_optimizer
        }
        world_size = max((status.world_size for status in active.values()), default=1)
        if world_size > 1:  # a worker that was restarted takes the place of the first
            by_rank = {s.rank: (f, s) for f, s in active.items() if s.world_size == world_size}
            return dict(by_rank[rank] for rank in sorted(by_rank))
        stepping = {folder: status for folder, status in active.items() if status.steps}
        return stepping or active

    def _has_all_steps(self) -> bool:
        ranks = list(self._ranks().values())
        steps = [rank.steps for rank in ranks if rank.has_optimizer]
        return bool(steps) and min(steps) >= self._steps and _are_all_here(ranks)

    def _fail_as_hung(self, program: UserProgram, waited_s: float) -> NoReturn:
        program.signal_all(signal.SIGURG)
        time.sleep(_STACK_S)
        places = []
        for folder, status in (self._ranks() or self._processes()).items():
            frames = _FRAME.findall((folder / STACK_FILE).read_text(errors="replace"))
            own = [frame for frame in frames if "-packages" not in frame[0]] or frames
            for file, line, function in own[:1]:
                places.append(f"Rank {status.rank} is in {function}, at {file}:{line}.")
        waiting = f"hangs or never steps: it took no step for {waited_s:.0f} s."
        self._fail(" ".join([waiting, *places[:8], "If it is only slow, give --timeout."]))

    def _fail(self, what: str) -> NoReturn:
        with self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - _TAIL_BYTES))
            lines = log.read().decode(errors="replace").rstrip().splitlines()
        output = "\n  ".join(["Its last output:", *_last_words(lines)])
        output = output if lines else "It printed nothing."
        raise ScenarioError(f"{self._role} ({shlex.join(self._words)}) {what} {output}")

    def collect(self, folder: Path) -> Recorded:
        ranks = self._ranks()
        statuses = list(ranks.values())
        if not self._processes():
            self._fail(
                "never imported PyTorch, or did so out of reach of PYTHONPATH: under python -I, -E "
                "or -S, in a container, or in a script that replaces that variable."
            )
        steps = min((status.steps for status in statuses if status.steps), default=0)
        if not steps and any(status.backward_passes for status in statuses):
            self._fail(
                "ran a backward pass, but never called the step() of a torch.optim.Optimizer."
            )
        if not steps and not any(status.calls for status in statuses):
            self._fail("never took an optimizer step, and gave no output of a module to compare.")
        if not _are_all_here(statuses):
            self._fail(f"ran a model on {len(ranks)} of its {statuses[0].local_world_size} ranks.")
        numbers = {s.rank if s.world_size > 1 else i: f for i, (f, s) in enumerate(ranks.items())}
        for rank, own in numbers.items():
            if not (own / "step0.safetensors").exists():
                self._fail(f"never took an optimizer step on rank {rank}.")
        for rank, own in numbers.items():
            for file in own.glob("step*.safetensors" if steps else "*.safetensors"):
                file.replace(folder / f"rank{rank}.{file.name}")
        return Recorded(len(ranks), steps)


def _are_all_here(ranks: list[Status]) -> bool:
    return bool(ranks) and len(ranks) >= ranks[0].local_world_size


def _are_done(ranks: list[Status]) -> bool:
    """A rank whose weights are all frozen has no optimizer, and no step to wait for."""
    training = [rank for rank in ranks if rank.has_optimizer]
    is_frozen = [rank.calls > 0 for rank in ranks if training and not rank.has_optimizer]
    return _are_all_here(ranks) and all(is_frozen) and all(r.is_done for r in training or ranks)


def _last_words(lines: list[str]) -> list[str]:
    """torchrun follows a worker's traceback with a page of its own, which says nothing of why."""
    own = (i for i, line in enumerate(lines) if "distributed/elastic/multiprocessing" in line)
    end = next((index for index in own if index), len(lines))
    return lines[:end][-_TAIL_LINES:]
