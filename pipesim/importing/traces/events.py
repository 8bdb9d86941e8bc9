"""One rank's trace as columns: what the host ran, and what the GPU ran for it."""

import re
from array import array
from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum
from itertools import count
from pathlib import Path
from typing import Any, Self

import numpy as np

from pipesim import limits
from pipesim.errors import ScenarioError
from pipesim.importing.traces.stream import event_batches
from pipesim.ops.tensors import Array


class Role(IntEnum):
    """What an event means to a pipeline."""

    COMPUTE = 0
    BACKWARD = 1
    POST = 2
    """The host starts a send or a receive."""
    TRANSFER = 3
    """A send or a receive, from its post to its end. Most of that is waiting."""
    ALL_TO_ALL = 4
    COLLECTIVE = 5
    STEP = 6
    ACTION = 7
    """One of torch.distributed.pipelining's annotations."""
    LOADER = 8
    OPTIMIZER = 9


_NAMES = {
    Role.BACKWARD: r"autograd::engine::evaluate_function",
    Role.POST: r"c10d::(send|recv)|nccl:(send|recv)",
    Role.TRANSFER: r"gloo:(send|recv)|.*[nr]ccl\w*Kernel_SendRecv",
    Role.ALL_TO_ALL: r"(_?c10d\w*:|nccl):all_?to_?all",
    Role.COLLECTIVE: r"_?c10d(_functional)?::|record_param_comms|gloo:|(void )?[nr]ccl",
    Role.STEP: r"ProfilerStep#\d{1,18}$",
    Role.ACTION: r"PP:|(Forward|Backward) \d{1,9}$",
    Role.LOADER: r"enumerate\(DataLoader\)",
    Role.OPTIMIZER: r"Optimizer\.step",
}
_ROLE = re.compile("|".join(f"(?P<{role.name}>{pattern})" for role, pattern in _NAMES.items()))
_OPERATOR, _ANNOTATION, _LAUNCH, _KERNEL = range(4)
_CATEGORIES = {
    "cpu_op": _OPERATOR,
    "user_annotation": _ANNOTATION,
    **dict.fromkeys(("cuda_runtime", "cuda_driver"), _LAUNCH),
    **dict.fromkeys(("kernel", "gpu_memcpy", "gpu_memset"), _KERNEL),
}
_COLUMNS = ("category", "name", "owner", "ts", "dur")
"""The owner is an operator's thread, or the correlation id of a launch or a kernel."""


@dataclass(frozen=True, eq=False)
class Events:
    """In the order in which the host issued them. Times are on the rank's own clock."""

    issued_s: Array
    """For a kernel its launch, and for any other event its start."""
    start_s: Array
    end_s: Array
    name: Array
    role: Array

    def __len__(self) -> int:
        return len(self.role)

    def __getitem__(self, chosen: Array | slice) -> Self:
        return type(self)(*(column[chosen] for column in vars(self).values()))

    @property
    def duration_s(self) -> Array:
        durations_s: Array = self.end_s - self.start_s
        return durations_s

    def of(self, *roles: Role) -> Self:
        return self[np.isin(self.role, roles)]

    def issued_in(self, start_s: float, end_s: float) -> Self:
        return self[slice(*np.searchsorted(self.issued_s, (start_s, end_s)))]

    def cover(self, times_s: Array) -> Array:
        """Whether each time is inside one of these events."""
        ends_s = np.maximum.accumulate(np.append(-np.inf, self.end_s))
        covered: Array = times_s < ends_s[np.searchsorted(self.start_s, times_s, "right")]
        return covered

    def joined(self, other: Self) -> Self:
        columns = zip(vars(self).values(), vars(other).values(), strict=True)
        both = type(self)(*map(np.concatenate, columns))
        return both[np.argsort(both.issued_s, kind="stable")]


@dataclass(frozen=True, eq=False)
class RankEvents:
    rank: int | None
    world_size: int | None
    names: list[str]
    annotations: Events
    host: Events
    """The outermost operators and posts of the training loop."""
    work: Events
    """What computes: kernels or, without a GPU, those operators."""
    arrivals_s: Array
    """When each send or receive ended, in order."""


def read_trace(path: Path) -> RankEvents:
    header: dict[str, Any] = {}
    try:
        rows, names = _rows(path, header)
        info = header.get("distributedInfo") or {}
        rank, size = (int(info[key]) if key in info else None for key in ("rank", "world_size"))
        base_s = float(header.get("baseTimeNanoseconds", 0)) / 1e9
        if not all(
            (np.abs(each) < 2**63).all() for each in (rows["ts"], rows["dur"], np.array(base_s))
        ):
            raise ValueError("a time is out of range")
        roles = np.array([_role(name) for name in names], np.int8)
    except ScenarioError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        message = f"this is not as torch.profiler writes a trace: {error!r:.100}."
        raise ScenarioError(message, file=str(path)) from None
    # Whole days are dropped, which keeps a double exact to well under a microsecond.
    rows["ts"] += base_s % 86_400 * 1e6
    return RankEvents(rank, size, names, *_split_events(rows, roles))


def _role(name: str) -> Role:
    match = _ROLE.match(name)
    return Role[str(match.lastgroup)] if match else Role.COMPUTE


def _rows(path: Path, header: dict[str, Any]) -> tuple[Array, list[str]]:
    names: dict[str, int] = defaultdict(count().__next__)
    threads: dict[object, int] = defaultdict(count().__next__)
    values = array("d")
    for batch in event_batches(path, header):
        for event in batch:
            category = _CATEGORIES.get(event.get("cat"))
            if category is None or "dur" not in event:
                continue
            if category < _LAUNCH:
                owner = threads[event.get("tid")]
            else:
                owner = event.get("args", {}).get("correlation", -1)
            values.fromlist([category, names[event["name"]], owner, event["ts"], event["dur"]])
        if len(values) > limits.TRACE_EVENTS * len(_COLUMNS) or len(names) > limits.TRACE_NAMES:
            most = f"{limits.TRACE_EVENTS:,} events or {limits.TRACE_NAMES:,} names"
            raise ScenarioError(f"{path} is past the limit of {most}. Profile fewer steps.")
    return np.frombuffer(values, [(name, float) for name in _COLUMNS]), list(names)


def _split_events(rows: Array, roles: Array) -> tuple[Events, Events, Events, Array]:
    """The last four fields of `RankEvents`."""

    def events(chosen: Array, issued_us: Array | None = None) -> Events:
        start_us, name = rows["ts"][chosen], rows["name"][chosen].astype(np.int32)
        end_us = start_us + np.maximum(rows["dur"][chosen], 0)
        issued_us = start_us if issued_us is None else issued_us
        found = Events(issued_us / 1e6, start_us / 1e6, end_us / 1e6, name, roles[name])
        return found[np.lexsort((-end_us, issued_us))]

    category, role = rows["category"], roles[rows["name"].astype(np.int32)]
    is_host = (category == _OPERATOR) & (role <= Role.COLLECTIVE) & (role != Role.TRANSFER)
    is_host |= (category == _ANNOTATION) & (role == Role.POST)
    # Other threads pin memory or serve collectives.
    in_loop = np.isin(role, (Role.STEP, Role.ACTION, Role.BACKWARD, Role.POST, Role.OPTIMIZER))
    threads = rows["owner"][(category < _LAUNCH) & in_loop]
    operators = events(is_host & np.isin(rows["owner"], threads))
    earlier_ends_s = np.maximum.accumulate(np.append(-np.inf, operators.end_s))[:-1]
    host = operators[operators.end_s > earlier_ends_s]
    annotations = events((category < _LAUNCH) & ((role >= Role.STEP) | (role == Role.TRANSFER)))
    host = host[~annotations.of(Role.LOADER).cover(host.start_s)]

    kernels = events(*_launched(rows))
    if not len(kernels.of(Role.COMPUTE)):
        work = host.of(Role.COMPUTE, Role.BACKWARD)
        arrivals_s = annotations.of(Role.TRANSFER).end_s
        host = host.of(Role.COMPUTE, Role.BACKWARD, Role.POST)
        return annotations, host, work, np.sort(arrivals_s)
    # All-to-all and ring attention use the kernel of a send, but from inside an operator.
    computing = host.of(Role.COMPUTE, Role.BACKWARD)
    transfers = kernels.of(Role.TRANSFER)
    all_to_alls = events((category < _LAUNCH) & (role == Role.ALL_TO_ALL))
    transfers = transfers[~computing.joined(all_to_alls).cover(transfers.issued_s)]
    work = kernels.of(Role.COMPUTE)
    bare = work[~computing.cover(work.issued_s)]  # as Triton and CUDA graphs launch them
    host = computing.joined(host.of(Role.POST))
    for launches, meaning in ((bare, Role.COMPUTE), (transfers, Role.POST)):
        at_s = launches.issued_s
        host = host.joined(Events(at_s, at_s, at_s, launches.name, np.full(len(at_s), meaning)))
    return annotations, host, work, np.sort(transfers.end_s)


def _launched(rows: Array) -> tuple[Array, Array]:
    """The kernels whose launch is in the trace, and when each was launched."""
    launches = np.flatnonzero(rows["category"] == _LAUNCH)
    launches = launches[np.argsort(rows["owner"][launches])]
    correlations = rows["owner"][launches]
    kernels = np.flatnonzero(rows["category"] == _KERNEL)
    kernels = kernels[np.isin(rows["owner"][kernels], correlations)]
    return kernels, rows["ts"][launches[np.searchsorted(correlations, rows["owner"][kernels])]]
