"""How many processes torchrun, deepspeed, mpirun and Slurm start."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from math import prod
from typing import NamedTuple

from pipesim.importing.shell import words as shell_words
from pipesim.importing.shell.state import MARK, UNKNOWN, UNSET, plain

Options = Mapping[str, str]
"""By long name, with dashes."""

_SLURM_LETTERS = {"N": "nodes", "n": "ntasks", "G": "gpus"}
_TORCHRUN = re.compile(r"torchrun|ft_launcher|torch\.distributed\.(run|launch)")


class Processes(NamedTuple):
    """Each count is digits, a mark for why it is unknown, or empty if nothing states it."""

    total: str = ""
    per_node: str = ""


def options(words: Sequence[str]) -> dict[str, str]:
    found = {}
    for word, after in zip(words, [*words[1:], "-"], strict=False):
        if joined := re.fullmatch(r"-([NnG])(\d+)", word):
            found[joined[1]] = joined[2]
        elif word.startswith("-"):
            name, has_value, value = word.lstrip("-").partition("=")
            value = value if has_value else "" if after.startswith("-") else after
            found[plain(name).replace("_", "-")] = "".join(UNSET.findall(name)) or value
    return found


def slurm_options(words: Sequence[str]) -> dict[str, str]:
    return {_SLURM_LETTERS.get(name, name): value for name, value in options(words).items()}


def slurm_header(script: str) -> dict[str, str]:
    """Slurm reads no further than the first command."""
    comments = takewhile(lambda line: line.strip()[:1] in "#", script.splitlines())
    lines = [line.removeprefix("#SBATCH") for line in comments if line.startswith("#SBATCH")]
    return slurm_options([word.strip("\"'") for line in lines for word in shell_words.split(line)])


def slurm_variables(slurm: Options) -> dict[str, str]:
    """Those that Slurm sets for a job with these options."""
    nodes, tasks = _nodes(slurm), _tasks(slurm)
    values = {
        **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), nodes),
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), tasks.total),
        "SLURM_NTASKS_PER_NODE": slurm.get("ntasks-per-node", ""),
        "SLURM_GPUS_PER_NODE": slurm.get("gpus-per-node", ""),
        "SLURM_GPUS_ON_NODE": _gpus_per_node(slurm),
        "SLURM_GPUS": slurm.get("gpus", ""),
    }
    return {name: value for name, value in values.items() if value}


def is_launcher(word: str) -> bool:
    name = word.rpartition("/")[2]
    return name in ("srun", "deepspeed", "mpirun", "mpiexec") or bool(_TORCHRUN.fullmatch(name))


def processes(prefix: Sequence[str], slurm: Options) -> Processes:
    """`prefix` is all that stands before the program. The innermost launcher decides."""
    found = Processes()
    for index, word in enumerate(prefix):
        name = plain(word).rpartition("/")[2]
        if name == "srun":
            slurm = {**slurm, **slurm_options(prefix[index:])}
            found = _tasks(slurm)
        elif _TORCHRUN.fullmatch(name):
            found = _torchrun(options(prefix[index:]), slurm)
        elif name == "deepspeed":
            found = _deepspeed(options(prefix[index:]), slurm)
        elif name in ("mpirun", "mpiexec"):
            given = options(prefix[index:])
            count = given.get("np", given.get("n", ""))
            found = Processes(
                _product(count), _product(given.get("npernode", given.get("ppn", "")))
            )
        elif name == "accelerate":
            found = Processes(_product(options(prefix[index:]).get("num-processes", "")))
    return found


def _product(*factors: str) -> str:
    numbers = [plain(each) for each in factors]
    if all(re.fullmatch(r"0*[1-9][0-9]{0,8}", each) for each in numbers):
        return str(prod(map(int, numbers)))
    mark = UNKNOWN.search("".join(factors)) or MARK.search("".join(factors))
    return mark[0] if mark else ""


def _exact(span: str) -> str:
    """`4:4` or `4-4` is 4. A true range stays as it is, and gives no count."""
    return re.sub(r"^(\d+)[-:]\1$", r"\1", span)


def _nodes(slurm: Options) -> str:
    return _exact(slurm.get("nodes", ""))


def _gpus_per_node(slurm: Options) -> str:
    gres = re.search(r"gpu(?::[^:,]+)?:(\d+)", slurm.get("gres", ""))
    return gres[1] if gres else slurm.get("gpus-per-node", "").rpartition(":")[2]


def _tasks(slurm: Options) -> Processes:
    per_node = slurm.get("ntasks-per-node", slurm.get("tasks-per-node", ""))
    count = _product(slurm["ntasks"]) if "ntasks" in slurm else _product(_nodes(slurm), per_node)
    return Processes(count, _product(per_node))


def _torchrun(given: Options, slurm: Options) -> Processes:
    per_node = given.get("nproc-per-node", given.get("nproc", "1"))
    if per_node in ("gpu", "auto"):
        per_node = _gpus_per_node(slurm)
    return Processes(_product(_exact(given.get("nnodes", "1")), per_node), _product(per_node))


def _deepspeed(given: Options, slurm: Options) -> Processes:
    """Without counts, it takes all the hosts of its hostfile, and all their devices."""
    if hosts := given.get("include", given.get("i")):
        slots = [host.partition(":")[2] for host in hosts.split("@")]
        is_known = all(slots) and not UNKNOWN.search(hosts)
        return Processes(str(sum(each.count(",") + 1 for each in slots)) if is_known else "")
    has_hostfile = "hostfile" in given or "H" in given
    nodes = given.get("num-nodes", _nodes(slurm) or ("" if has_hostfile else "1"))
    per_node = given.get("num-gpus", given.get("num-accelerators", _gpus_per_node(slurm)))
    return Processes(_product(nodes, per_node), _product(per_node))
