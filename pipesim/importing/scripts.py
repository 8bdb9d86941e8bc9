"""Finds the training command of a launch script, through whatever wraps it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pipesim.errors import ScenarioError
from pipesim.importing import launchers
from pipesim.importing.launchers import Processes
from pipesim.importing.shell.interpreter import Shell, file_name
from pipesim.importing.shell.state import UNKNOWN, MarkOrigin, either, plain

_JOB_FLAG = re.compile(
    r"--(num-layers|hidden-size|micro-batch-size|tensor-model-parallel-size|job\.config[-_]file)\b"
)
_TORCHTITAN = re.compile(r"torchtitan[./]train|run_train\.sh$|--job\.config[-_]file")
_OTHER_TOOL = re.compile(r"convert|preprocess|generat|eval|server|infer")
_OTHER_MODEL = re.compile(r"pretrain_(bert|t5|mamba|hybrid|vlm|vision|retro|ict)")
_FLAGS = re.compile(r"\s*--\w.*\s--\w", re.DOTALL)
_SHELLS = ("bash", "sh", "zsh")
_RUNNERS = {"sbatch", "srun", "mpirun", "ssh", "docker", "apptainer", "singularity", "enroot"}
_RUNNERS |= {"nohup", "exec", "env", "time", "timeout"}
_RUN_TRAIN_DEVICES = "8"


@dataclass(frozen=True)
class JobCommand:
    is_torchtitan: bool
    arguments: list[str]
    """With marks, which the shell's ledger explains."""
    processes: Processes
    file: str
    line: int
    doubts: tuple[str, ...] = ()
    """The marks of the unknown conditions around it."""


class Scripts:
    """The given scripts. Those that no other one names are followed, in order."""

    def __init__(
        self,
        texts: Mapping[Path, str],
        find_config: Callable[[str], str | None],
        variables: Mapping[str, str],
    ):
        self.shell = Shell(self._start, self._find, variables)
        self._texts = {path.name: self.shell.cleaned(text) for path, text in texts.items()}
        self._paths, self._find_config = list(texts), find_config
        self._launches: list[JobCommand] = []
        self._loose_arguments: list[str] = []
        self._wrappers: list[str] = []
        self._slurm: dict[str, str] = {}
        self._running: list[str] = []
        self._unknown_command: MarkOrigin | None = None

    def launch(self) -> JobCommand:
        first = self._paths[0]
        try:
            for path in [each for each in self._paths if not self._is_named(each.name)] or [first]:
                self._follow(path)
        except RecursionError:
            raise ScenarioError(
                "this script nests too deeply to follow.", file=str(first)
            ) from None
        except ScenarioError as error:
            place = (error.file, error.line) if error.file else (self.shell.file, self.shell.line)
            raise ScenarioError(error.message, "", *place) from None
        if self._launches:
            return self._chosen()
        arguments = self._loose_arguments or self._variable_of_arguments()
        if any(map(_JOB_FLAG.match, arguments)):
            return JobCommand(False, arguments, Processes(), str(first), 1)
        if origin := self._unknown_command:
            raise ScenarioError(f"the command {origin.reason}. {origin.remedy}", file=str(first))
        raise ScenarioError(
            " ".join([
                f"{first} is neither a torch.profiler trace nor a scenario, and as a script or log "
                "it starts no training with Megatron or torchtitan.",
                *self.shell.remarks,
                "Give the scripts that it calls too, or the job's log.",
            ])
        )  # fmt: skip

    def _variable_of_arguments(self) -> list[str]:
        """Where the launcher is in a file that was not given, one variable may hold all flags."""
        variables = self.shell.state.variables
        words = {name: " ".join(array.values()).split() for name, array in variables.items()}
        flags = {word for each in words.values() for word in each if word.startswith("--")}
        for name, arguments in words.items():
            if flags and flags <= set(arguments):
                self.shell.remark(f"No command starts the job, so ${name} is taken for it.")
                return arguments
        return []

    def _is_named(self, name: str) -> bool:
        use = re.compile(rf"^(?![ \t]*(#|echo)).*(?<![\w.-]){re.escape(name)}\b", re.MULTILINE)
        return any(use.search(text) for other, text in self._texts.items() if other != name)

    def _follow(self, path: Path) -> None:
        text = self._texts[path.name]
        self._enter_slurm(launchers.slurm_header(text))
        self.shell.state.arguments = (path.name, *self._positional())
        self._running.append(path.name)
        self.shell.run_script(text, str(path))

    def _positional(self) -> list[str]:
        pinned = self.shell.ledger.pinned
        count = max((int(name) for name in pinned if re.fullmatch("[0-9]{1,2}", name)), default=0)
        return [
            pinned.get(name, self.shell.ledger.unset(name))
            for name in map(str, range(1, count + 1))
        ]

    def _enter_slurm(self, options: Mapping[str, str]) -> None:
        self._slurm |= options
        if nodes := self.shell.ledger.pinned.get("SLURM_NNODES"):
            self._slurm["nodes"] = nodes
        for name, value in launchers.slurm_variables(self._slurm).items():
            self._export(name, value)

    def _export(self, name: str, value: str) -> None:
        self.shell.state.set(name, value)
        self.shell.state.exported |= {name}

    def _find(self, path: str) -> str | None:
        text = self._texts.get(file_name(path)) or self._find_config(path)
        return text and self.shell.cleaned(text)

    def _start(self, words: list[str]) -> bool:
        count = len(self._launches)
        if words[0].startswith("--"):
            self._loose_arguments += words
        elif not words[1:] and UNKNOWN.fullmatch(words[0]):
            self._unknown_command = self.shell.ledger.origins[words[0]]
        elif not self._runs_script(words):
            self._record(words)
        return len(self._launches) > count

    def _runs_script(self, words: list[str]) -> bool:
        """Follows the script that a shell, ssh or sbatch is given, as text or as a file."""
        has_shell = False
        for index, word in enumerate(words):
            name, before = file_name(word), words[:index]
            text = re.sub(r"^--wrap=", "", word)
            follows_dash_c = index and re.fullmatch(r"-[a-z]*c[a-z]*", words[index - 1])
            is_remote = words[0] in ("ssh", "pdsh", "sbatch") and " " in text.strip()
            if (has_shell and follows_dash_c) or (is_remote and not text.startswith("-")):
                return self._run_inside(before, text, words[index + 1 :])
            is_program = has_shell or not index or file_name(words[0]) in _RUNNERS
            is_script = name in self._texts or name in self.shell.written
            if is_program and is_script and name not in self._running and "--" not in word:
                return self._run_inside(before, self.shell.read(word) or "", words[index:], name)
            if name.endswith(".py"):
                return False
            has_shell |= name in _SHELLS
        if (has_shell or words[0] == "sbatch") and self.shell.streams.input:
            return self._run_inside(words, self.shell.streams.input, ["bash"])
        return False

    def _run_inside(self, wrapper: list[str], text: str, words: list[str], name: str = "") -> bool:
        outer = self._wrappers, self._running
        self._wrappers, self._running = [*self._wrappers, *wrapper], [*self._running, name]
        with self.shell.subshell(self.shell.state.child(words or ["bash"])):
            if wrapper[:1] == ["sbatch"]:
                self._enter_slurm(launchers.slurm_header(text) | launchers.slurm_options(wrapper))
            for assignment in filter(None, map(re.compile(r"(\w+)=(.*)").fullmatch, wrapper)):
                self._export(*assignment.groups())
            self.shell.run_text(text, name)
        self._wrappers, self._running = outer
        return True

    def _record(self, words: list[str]) -> None:
        # A wrapper that was not given may take all the flags as one word.
        words = [part for w in words for part in (w.split() if _FLAGS.match(w) else [w])]
        at = _program(words)
        program = file_name(words[at])
        is_torchtitan = any(map(_TORCHTITAN.search, words))
        is_megatron = any(map(_JOB_FLAG.match, words)) and not _OTHER_TOOL.search(program)
        is_started = program.startswith("pretrain") and any(w.startswith("--") for w in words[at:])
        if not (is_torchtitan or is_megatron or is_started):
            return
        if _OTHER_MODEL.match(program):
            raise ScenarioError(f"{program} trains no GPT-style decoder, and only those import.")
        arguments, state = words[at + 1 :], self.shell.state
        processes = launchers.processes([*self._wrappers, *words[:at]], self._slurm)
        if program == "run_train.sh":  # torchtitan's own wrapper, which was not given
            arguments = ["--job.config_file", state.get("CONFIG_FILE") or "", *arguments]
            wrapped = ["torchrun", "--nproc-per-node", state.get("NGPU") or _RUN_TRAIN_DEVICES]
            processes = launchers.processes(wrapped, {})
        place = self.shell.file, self.shell.line
        self._launches.append(
            JobCommand(is_torchtitan, arguments, processes, *place, (*self.shell.doubts,))
        )
        self.shell.has_started_job = True

    def _chosen(self) -> JobCommand:
        launch, *others = self._launches
        if flags := [plain(word) for word in self._loose_arguments if word.startswith("--")]:
            self.shell.remark(
                f"{flags[0]} and what follows it never reach the job: a comment or a missing "
                "backslash ends the command before them."
            )
        for other in others:
            if doubts := [mark for mark in launch.doubts if mark in other.doubts]:
                is_same = other.processes.total == launch.processes.total
                launch = replace(
                    launch,
                    arguments=either(launch.arguments, other.arguments, doubts[-1]),
                    processes=launch.processes if is_same else Processes(doubts[-1]),
                )
            elif other.arguments != launch.arguments:
                self.shell.remark(f"The script starts {len(others) + 1} jobs. This is the first.")
        return launch


def _program(words: Sequence[str]) -> int:
    """The index of the word after which the job's own arguments start."""
    first_flag = next((i for i, word in enumerate(words) if _JOB_FLAG.match(word)), len(words))
    for index, word in enumerate(map(plain, words[:first_flag])):
        if not word.startswith("-") and (word.endswith(".py") or _TORCHTITAN.search(word)):
            return index
    # Its name is unknown: it is the first word after the launcher that is no option's value.
    names = (index for index in range(first_flag) if launchers.is_launcher(words[index]))
    for index in range(max(names, default=0) + 1, first_flag if words[first_flag:] else 0):
        is_value = words[index - 1].startswith("--") and "=" not in words[index - 1]
        if not words[index].startswith("-") and not is_value:
            return index
    return first_flag - 1
