"""The fit of constants to whole steps and stages, with all sources and with each left out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipesim.calibration.fitting import FitProblem, Prior, Response, rounded
from pipesim.ops.tensors import Array
from pipesim.simulation.evidence import worth
from tools.fitting.measured import Measurement, origin_of
from tools.fitting.priors import Priors
from tools.fitting.tables import Table, in_force, merged

_LEAST_SCATTER = 0.02
"""About what repeats of one run differ by."""
_FIRST_SCATTER = 0.05
_REWEIGHINGS = 3
_CORRECTIONS = 2


@dataclass(frozen=True)
class Unknowns:
    """Some constants of a table, as a vector."""

    priors: Mapping[tuple[str, str], Prior]
    """By owner and name."""
    table: Table

    @classmethod
    def of(cls, priors: Priors, table: Table) -> "Unknowns":
        flat = {(owner, name): each for owner in priors for name, each in priors[owner].items()}
        return cls(flat, table)

    @property
    def start(self) -> Array:
        """The table's own values, since slopes are best taken near the answer."""
        table, priors = self.table, self.priors.items()
        return np.array([table.get(o, {}).get(name, each.value) for (o, name), each in priors])

    def table_at(self, values: Array) -> Table:
        pairs = zip(self.priors, values.tolist(), strict=True)
        return merged(self.table, *({owner: {name: value}} for (owner, name), value in pairs))

    def rounded_table(self, values: Array) -> Table:
        return self.table_at(np.array(list(map(rounded, values))))


class JointFit:
    """Takes the slopes once. Every fit, whatever it leaves out, then costs almost nothing."""

    def __init__(self, unknowns: Unknowns, measurements: Sequence[Measurement]):
        self._unknowns, self._measurements = unknowns, measurements
        self._priors = list(unknowns.priors.values())
        rows = [each for each in measurements for _ in each.times_s]
        self._measured_s = np.concatenate([each.times_s for each in measurements])
        self._origins = np.array([origin_of(each.source) for each in rows])
        # A source's steps are one group, and each pass of its stages another.
        groups = [
            f"{each.source} {type(each).__name__} {column}"
            for each in measurements
            for column in range(len(each.times_s))
        ]
        self._group = np.unique(groups, return_inverse=True)[1]

    def table(self, without: str | None = None) -> Table:
        """The constants, from every origin but that one."""
        return self._unknowns.rounded_table(self._best(self._response, without))

    @cached_property
    def _response(self) -> Response:
        response = Response.of(self._predicted_s, self._priors, self._unknowns.start)
        for _ in range(_CORRECTIONS):
            values = self._best(response, None)
            response = response.through(values, self._predicted_s(values))
        return response

    def _predicted_s(self, values: Array) -> Array:
        with in_force(self._unknowns.table_at(values)):
            return np.concatenate([each.predicted_s() for each in self._measurements])

    def _best(self, response: Response, without: str | None) -> Array:
        """A source counts for less the more its runs scatter about the fit."""
        counts = np.bincount(self._group)
        scatter = np.full(len(counts), _FIRST_SCATTER)
        for _ in range(_REWEIGHINGS):
            weights = (self._origins != without) * worth(self._group) / scatter[self._group]
            values = FitProblem(self._priors, self._measured_s, weights).best(response)
            errors = np.abs(response.times_s(values) / self._measured_s - 1)
            scatter = np.hypot(np.bincount(self._group, errors) / counts, _LEAST_SCATTER)
        return values
