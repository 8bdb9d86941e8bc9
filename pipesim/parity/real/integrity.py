"""Does a recording hold the tensors that its metadata describes?

All that reads one relies on that. A gradient that was merely deleted would pass for a fault.
"""

import math

from pipesim.errors import ScenarioError
from pipesim.parity.real.dumps import Dump
from pipesim.parity.real.runs import HeldWeight, RunFiles
from pipesim.recording.hooks.sampling import FOLD

_PROBE_KINDS = ("probe_positions", "probe_weight", "passes")


def check_recording(run: RunFiles) -> None:
    """Snapshots have no metadata, and so nothing to check."""
    for rank in run.ranks:
        dumps = [*rank.steps, *rank.calls]
        if len(dumps) == 1 and not dumps[0].is_recording:
            continue
        for dump in dumps:
            _require(dump.is_recording, dump, "its metadata is gone")
        for weight in rank.weights:
            for step in range(len(rank.steps)):
                _check_weight(weight, step)
        for dump in rank.calls:
            for key in dump.facts.widths:
                _require_rows(dump, key, "", FOLD)


def _check_weight(weight: HeldWeight, step: int) -> None:
    dump, name = weight.rank.steps[step], weight.name
    kinds = [kind for kind in dump.keys if dump.has(kind, name)]
    if not (facts := (dump.facts.weights or {}).get(name)):
        _require(not kinds, dump, f"its metadata does not describe {name}")
        return
    if facts.shape != weight.shape:
        raise ScenarioError(
            f"{name} has shape {list(facts.shape)} in {dump.path}, but had {list(weight.shape)} "
            f"in the first step. Record only the steps before it changes, with --steps {step}."
        )
    if not step and "starts" in kinds:
        starts = dump.read("starts", name)
        are_inside = starts.dtype.kind == "i" and ((starts >= 0) & (starts < weight.size)).all()
        _require(starts.ndim == 1 and are_inside, dump, f"starts/{name} has no places in {name}")
    _require_values(dump, "weight", name, weight.stored_count)
    start, stop = facts.span or (0, weight.size)
    problem = f"the span {start} to {stop} does not lie in the {weight.size} values of {name}"
    _require(0 <= start <= stop <= weight.size, dump, problem)
    of_optimizer = {
        "grad": facts.span or "grad" in kinds or "update" in kinds,
        "update": facts.update_format or "update" in kinds,
        **{kind: True for kind in kinds if kind.startswith("state.")},
    }
    for kind in filter(of_optimizer.get, of_optimizer):
        _require_values(dump, kind, name, len(weight.optimized(step)))
    if not set(kinds).isdisjoint(_PROBE_KINDS):
        count = math.prod(_shape(dump, "probe_positions", name))
        for kind in ("probe_positions", "probe_weight"):
            _require_shape(_shape(dump, kind, name) == (count,), dump, kind, name, f"[{count}]")
        _require_rows(dump, "passes", name, count)


def _require_values(dump: Dump, kind: str, name: str, count: int) -> None:
    _require_shape(
        math.prod(_shape(dump, kind, name)) == count, dump, kind, name, f"{count} values"
    )


def _require_rows(dump: Dump, kind: str, name: str, width: int) -> None:
    shape = _shape(dump, kind, name)
    _require_shape(shape[1:] == (width,) and shape[0] > 0, dump, kind, name, f"rows of {width}")


def _require_shape(holds: bool, dump: Dump, kind: str, name: str, wanted: str) -> None:
    if not holds:
        found = f"{dump.keys[kind][name]} has shape {list(dump.shape(kind, name))}"
        raise _damaged(dump, f"{found}, but should have {wanted}")


def _shape(dump: Dump, kind: str, name: str) -> tuple[int, ...]:
    _require(dump.has(kind, name), dump, f"{kind}/{name}".rstrip("/") + " is missing")
    return dump.shape(kind, name)


def _require(holds: object, dump: Dump, problem: str) -> None:
    if not holds:
        raise _damaged(dump, problem)


def _damaged(dump: Dump, problem: str) -> ScenarioError:
    return ScenarioError(f"{dump.path} is damaged: {problem}. Record it again.")
