"""A program that does not train: is each row of the reference's output among the run's?

Rows are matched by value, since micro-batches and replicas cut the batch up, and a pipeline makes
calls of its own to find shapes.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pipesim.ops.tensors import Array
from pipesim.parity.diagnosis.causes import Cause, Diagnosis
from pipesim.parity.diagnosis.findings import ErrorTable, Finding
from pipesim.parity.diagnosis.measures import fit
from pipesim.parity.real.clues import never_called
from pipesim.parity.real.dumps import Dump
from pipesim.parity.real.matching import Matching
from pipesim.recording.hooks.sampling import FOLD

_MOST_ROWS, _ROWS_AT_ONCE = 4096, 256
_FLOOR_SHARE = 0.1
_NARROW_ROW_ERROR, _NARROW_OUTLIERS = 1.5, 0.02
"""In 16 bits a row may be off by so many tolerances, and this share of rows by more."""
_NARROW_MEDIAN_ERROR = 0.3
_LEAST_VARIETY = 2


class _Call(NamedTuple):
    device: int
    folded: Array
    width: int

    @property
    def rows(self) -> Array:
        """Neighbouring folds have opposite signs, so that a large mean does not drown the rest."""
        difference: Array = self.folded[:, : FOLD // 2] - self.folded[:, FOLD // 2 :]
        return difference


def _calls(dumps: list[Dump], device: int, key: str, roots: set[int] | None = None) -> list[_Call]:
    return [
        _Call(device, dump.read(key).astype(float), dump.facts.widths[key])
        for dump in dumps
        if key in dump.facts.widths and (roots is None or dump.facts.root in roots)
    ]


def _nearest(wanted: Array, found: Array) -> tuple[Array, Array]:
    """For each wanted row, the index of the nearest found one, and its relative distance."""
    found = np.where(np.isfinite(found).all(axis=1, keepdims=True), found, np.finfo(np.float32).max)
    squares = np.vecdot(found, found)
    parts = np.array_split(wanted, 1 + len(wanted) // _ROWS_AT_ONCE)
    nearest = np.concatenate([np.argmin(squares - 2 * part @ found.T, axis=1) for part in parts])
    sizes = np.linalg.norm(wanted, axis=1)
    floor = _FLOOR_SHARE * np.nanmedian(sizes) + np.finfo(float).tiny
    return nearest, np.linalg.norm(found[nearest] - wanted, axis=1) / (sizes + floor)


def _thinned(rows: Array) -> Array:
    return rows[:: 1 + len(rows) // _MOST_ROWS]


class Outputs:
    def __init__(self, matching: Matching, table: ErrorTable):
        self._matching, self._table, self._reference = matching, table, matching.reference.rank
        precision = table.precision
        self._limit = precision.tolerance * (_NARROW_ROW_ERROR if precision.is_narrow else 1)
        self._outliers = _NARROW_OUTLIERS if precision.is_narrow else 0.0
        self.doubt: str | None = None
        self.rows = 0

    def compare(self) -> Finding | None:
        targets = [each for each in self._matching.placements if each.facts().roots]
        if not (targets and self._reference.calls):
            self.doubt = "The reference gave no output of a module with weights."
            return None
        last = max(targets, key=lambda each: each.facts().use or 0)
        root = max(last.facts().roots)
        roots: defaultdict[int, set[int]] = defaultdict(set)
        holders = self._matching.placements[last]
        # If no rank calls the last layer, those that hold it still give the run's output.
        for each in [p for p in holders if not self._matching.is_spare(p)] or holders:
            roots[each.weight.device].update(each.weight.facts().roots)
        for index, wanted in enumerate(self._of_reference(root)):
            key = f"output{index}"
            own = [
                _calls(r.calls, r.number, key, roots[r.number]) for r in self._matching.run.ranks
            ]
            found = _of_width([each for each in own if each], wanted[0].width)
            if found and (finding := self._on_output(f"output {index}", wanted, found)):
                return finding
            if not (found or index):
                self.doubt = f"The run gave no output with rows of {wanted[0].width} values."
        return None

    def _of_reference(self, root: int) -> Iterator[list[_Call]]:
        index = 0
        while calls := _calls(self._reference.calls, 0, f"output{index}", {root}):
            yield [each for each in calls if each.width == calls[-1].width]
            index += 1

    def _on_output(self, name: str, calls: list[_Call], found: list[list[_Call]]) -> Finding | None:
        every = np.concatenate([each.rows for each in calls])
        wanted, run_calls = _thinned(every), [call for own in found for call in own]
        if not np.isfinite(every).all():
            self.doubt = f"The reference's {name} is not finite."
            return None
        rows = np.concatenate([call.rows for call in run_calls])
        devices = np.concatenate([[call.device] * len(call.folded) for call in run_calls])
        nearest, errors = _nearest(wanted, rows)
        ranks = (self._reference, *self._matching.run.ranks)
        if any(dump.facts.is_cut_short for rank in ranks for dump in rank.calls[-1:]):
            # Either side may have rows that came too late for the other's recording.
            kept = max(1, int(len(wanted) * min(1, len(rows) / len(every)) / 2))
            wanted, nearest, errors = wanted[:kept], nearest[:kept], errors[:kept]
            found = []
        self.rows += len(wanted)
        self._table.note("outputs", name, float(errors.max()))
        are_wrong, typical = errors > self._limit, float(np.median(errors))
        if are_wrong.mean() > self._outliers:
            worst = int(np.argmax(errors))
            evidence = (
                f"{are_wrong.sum()} of {len(wanted)} rows of the reference's {name} are not among "
                f"the run's. The nearest rows are off by {np.median(errors[are_wrong]):.2g}."
            )
            cause = Cause.UNKNOWN
            if not all(np.isfinite(call.folded).all() for own in found for call in own[1:] or own):
                cause, evidence = Cause.NOT_FINITE, f"{evidence} Some are not finite."
            elif len(rows) < len(every):
                evidence += f" The run gave {len(rows)} rows, and the reference {len(every)}."
            elif (last := fit(rows[-len(every) :], every, 0)).relative_residual <= self._limit:
                evidence += f" The run's rows are {last.scale:.4g} times the reference's."
            evidence = " ".join([evidence, *never_called(self._matching)])
            divergence = self._table.reject(
                "outputs", name, int(devices[nearest[worst]]), errors[worst]
            )
            return Finding(divergence, Diagnosis(cause, evidence))
        if self._outliers and typical > _NARROW_MEDIAN_ERROR * self._table.tolerance:
            self.doubt = (
                f"The rows of {name} are off by {typical:.2g}: much for rounding, but possible."
            )
        variety = np.linalg.norm(every - every.mean(axis=0)) / (np.linalg.norm(every) or 1)
        noise = max(typical, self._table.precision.copy_tolerance)
        are_alike = len(every) > 1 and variety < _LEAST_VARIETY * noise
        if name == "output 0" and (are_alike or not every.any()):
            self.doubt = (
                "The reference's output rows are all alike, so a wrong run could match too."
            )
        return next(filter(None, (self._on_holder(name, own, every) for own in found)), None)

    def _on_holder(self, name: str, calls: list[_Call], wanted: Array) -> Finding | None:
        """Another replica may have given the right rows. And they may be in the wrong order."""
        matched = [_nearest(_thinned(call.rows), wanted) for call in calls]
        are_right = [
            np.mean(errors <= self._limit) >= 1 - 2 * self._outliers for _, errors in matched
        ]
        device = calls[0].device
        if not any(are_right):
            error = float(np.median(matched[-1][1]))
            evidence = f"On device {device} the {name} is off by {error:.2g}, though not elsewhere."
            divergence = self._table.reject("outputs", name, device, error)
            return Finding(divergence, Diagnosis(Cause.UNKNOWN, evidence))
        order = [int(np.median(at)) for (at, _), ok in zip(matched, are_right, strict=True) if ok]
        if order != sorted(order) and self._inputs_are_in_order():
            evidence = (
                f"The inputs go in in the reference's order, but device {device} gives the rows of "
                f"{name} in the order {', '.join(map(str, np.argsort(np.argsort(order))[:16]))}."
            )
            divergence = self._table.reject("outputs", name, device, 1.0)
            return Finding(divergence, Diagnosis(Cause.MICRO_BATCHES_SWAPPED, evidence))
        return None

    def _inputs_are_in_order(self) -> bool:
        """False too if some rows are equal, since those have no one place in the order."""
        wanted = _calls(self._reference.calls, 0, "input")
        first = self._matching.run.ranks[0]
        if not first.calls or len(wanted) != 1:
            return False
        if len(np.unique(wanted[0].rows, axis=0)) < len(wanted[0].rows):
            return False
        found = _calls(first.calls, first.number, "input", {first.calls[0].facts.root or 0})
        matched = [_nearest(_thinned(call.rows), wanted[0].rows) for call in found]
        order = [int(np.median(at)) for at, errors in matched if errors.max() <= self._limit]
        return len(set(order)) > 1 and order == sorted(order)


def _of_width(by_rank: list[list[_Call]], width: int) -> list[list[_Call]]:
    """Each holder's calls. Tensor ranks that each have some of the columns make one holder."""
    found = [own for calls in by_rank if (own := [c for c in calls if c.width == width])]
    if found:
        return found
    group: list[list[_Call]] = []
    for calls in by_rank:
        group.append(calls)
        if sum(own[-1].width for own in group) >= width:
            shapes = {tuple(len(call.folded) for call in own) for own in group}
            found += [list(map(_side_by_side, *group))] if len(shapes) == 1 < len(group) else []
            group = []
    return found


def _side_by_side(*shards: _Call) -> _Call:
    offsets = np.cumsum([0, *(shard.width for shard in shards)])
    rolled = [np.roll(s.folded, at, axis=1) for s, at in zip(shards, offsets, strict=False)]
    return _Call(shards[0].device, np.sum(rolled, axis=0), int(offsets[-1]))
