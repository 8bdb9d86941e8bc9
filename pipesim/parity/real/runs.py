"""The files of one run, by rank and step, and the weights in them."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.numerics.gradients import chunks
from pipesim.ops.tensors import Array
from pipesim.parity.diagnosis.measures import noise_level
from pipesim.parity.real.dumps import Dump, Summary, WeightFacts
from pipesim.progress import Progress
from pipesim.recording.hooks.sampling import positions_of

_RECORDED = re.compile(r"rank(\d{1,9})\.(step|call)(\d{1,9})\.safetensors")
_ENDINGS = (".safetensors", ".npz")


@dataclass(eq=False)
class RankFiles:
    number: int
    steps: list[Dump] = field(default_factory=list)
    calls: list[Dump] = field(default_factory=list)
    """The outputs of a program that does not train."""

    @cached_property
    def weights(self) -> list["HeldWeight"]:
        return [HeldWeight(self, name) for name in self.steps[0].names]

    @cached_property
    def noise_level(self) -> float:
        """Of the first step's gradients."""
        return noise_level((each.gradient_norm(0), each.size) for each in self.weights)


@dataclass(eq=False)
class HeldWeight:
    """One weight, or one shard of it, on one rank. A recording stores a sample of a large one."""

    rank: RankFiles
    name: str

    def __str__(self) -> str:
        return f"{self.name} on device {self.device}"

    @property
    def device(self) -> int:
        return self.rank.number

    def summary(self, kind: str, step: int = 0) -> Summary | None:
        return self.rank.steps[step].summary(kind, self.name)

    def has(self, kind: str, step: int = 0) -> bool:
        """A rank whose weights are all frozen has only the first step."""
        return step < len(self.rank.steps) and self.rank.steps[step].has(kind, self.name)

    def read(self, kind: str, step: int = 0) -> Array:
        """Flat."""
        return self.rank.steps[step].read(kind, self.name).ravel()

    def facts(self, step: int = 0) -> WeightFacts:
        if recorded := (self.rank.steps[step].facts.weights or {}).get(self.name):
            return recorded
        weight, gradient = self.summary("weight"), self.summary("grad")
        first = weight or gradient
        assert first
        if gradient and gradient.shape != first.shape:
            raise ScenarioError(
                f"{gradient.key} in {self.rank.steps[0].path} has shape {list(gradient.shape)}, "
                f"but its weight has {list(first.shape)}."
            )
        gradient_format = gradient.format if gradient else None
        return WeightFacts(
            shape=first.shape, format=first.format or "fp64", gradient_format=gradient_format
        )

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self.facts().shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def positions(self) -> Array | None:
        """The flat positions of the stored values, unless all are stored."""
        return positions_of(self.read("starts"), self.size) if self.has("starts") else None

    @property
    def stored_count(self) -> int:
        return self.size if self.positions is None else len(self.positions)

    def positions_at(self, indices: Array | None) -> Array:
        """Where in the flat tensor these stored values are. None stands for all of them."""
        indices = np.arange(self.stored_count) if indices is None else indices
        return indices if self.positions is None else self.positions[indices]

    def optimized(self, step: int) -> range:
        """The stored values that a gradient, an update and a state are recorded for."""
        span = self.facts(step).span or (0, self.size)
        return range(*(span if self.positions is None else np.searchsorted(self.positions, span)))

    def updates_all(self, step: int) -> bool:
        return self.has("update", step) and len(self.optimized(step)) == self.stored_count

    def gradient_norm(self, step: int) -> float:
        summary, exact = self.summary("grad", step), self.facts(step).norm
        return 0.0 if summary is None else summary.norm if exact is None else exact

    def checksum(self, step: int) -> float:
        if (recorded := self.facts(step).checksum) is not None:
            return recorded
        own = self.optimized(step)
        arrays = self.read("grad", step), self.read("weight", step)[own.start : own.stop]
        return sum(float(a @ b) for a, b in zip(*map(chunks, arrays), strict=True))


class RunFiles:
    def __init__(self, paths: Sequence[Path], progress: Progress):
        files = [file for path in paths for file in _files_in(path)]
        numbered: defaultdict[int, dict[tuple[str, int], Path]] = defaultdict(dict)
        for file, (rank, kind, index) in zip(files, _places(files), strict=True):
            if (other := numbered[rank].setdefault((kind, index), file)) is not file:
                raise ScenarioError(f"{other} and {file} are both of rank {rank}. Give one run.")
        self.ranks = [RankFiles(number) for number in sorted(numbered)]
        for done, own in enumerate(self.ranks):
            progress("reading", done, len(self.ranks))
            for (kind, index), file in sorted(numbered[own.number].items()):
                dumps = own.steps if kind == "step" else own.calls
                if index != len(dumps) or ("step", 0) not in numbered[own.number]:
                    raise ScenarioError(f"a file before {file} is missing. Give its whole folder.")
                dumps.append(Dump(file))
        self.first_files = [rank.steps[0] for rank in self.ranks]
        self.weights = [weight for rank in self.ranks for weight in rank.weights]
        self.is_recording = all(dump.is_recording for dump in self.first_files)

    def has(self, kind: str) -> bool:
        return any(dump.keys[kind] for dump in self.first_files)

    @property
    def steps(self) -> int:
        """Those that every rank with gradients has."""
        return min((len(r.steps) for r in self.ranks if r.steps[0].keys["grad"]), default=1)

    @property
    def missing_rank(self) -> int | None:
        numbers = {rank.number for rank in self.ranks}
        count = max(max(numbers) + 1, *(dump.facts.world_size for dump in self.first_files))
        first_gap = min(set(range(len(numbers) + 1)) - numbers)
        return first_gap if first_gap < count else None


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    try:
        files = [each for each in path.iterdir() if each.suffix.lower() in _ENDINGS]
    except OSError as error:
        raise ScenarioError(f"cannot read {path}: {error.strerror}.") from None
    if not (files := sorted(each for each in files if not each.name.startswith("."))):
        raise ScenarioError(f"the folder {path} has no .safetensors or .npz files.")
    return files


def expanded(paths: Sequence[Path], leaving_out: Path | None) -> list[Path]:
    """With each folder's files in its place. The reference may lie in the same folder."""
    other = leaving_out and leaving_out.resolve()
    return [f for path in paths for f in _files_in(path) if f is path or f.resolve() != other]


def _places(files: Sequence[Path]) -> list[tuple[int, str, int]]:
    """Rank, kind and number. A snapshot's rank is that in its path; failing that, its position."""
    recorded = [match for file in files if (match := _RECORDED.fullmatch(file.name))]
    if len(recorded) == len(files):
        return [(int(match[1]), match[2], int(match[3])) for match in recorded]
    if recorded:  # as a rank of its own, a stray file would fail a sound run
        stray = next(file for file in files if not _RECORDED.fullmatch(file.name))
        raise ScenarioError(f"{stray} is not of the recording beside it. Move it elsewhere.")
    found = [re.findall(r"rank[_-]?(\d{1,9})", str(file), re.IGNORECASE) for file in files]
    numbers = [int(each[-1]) for each in found if each]
    ranks = numbers if len(set(numbers)) == len(files) else range(len(files))
    return [(rank, "step", 0) for rank in ranks]
