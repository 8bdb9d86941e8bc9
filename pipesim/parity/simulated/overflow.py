"""Do all devices skip an update when one of them overflows?

A dynamic loss scale grows until something overflows, so every long fp16 run meets that. The few
steps that are verified seldom do, so each fp16 run is put to the test, whatever its switches.
"""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from pipesim.numerics.arithmetic import Arithmetic, Rounding
from pipesim.numerics.pipelined import PipelinedRun
from pipesim.ops.tensors import Array
from pipesim.parity.diagnosis.causes import Cause, Diagnosis
from pipesim.parity.diagnosis.findings import Finding
from pipesim.parity.result import Divergence
from pipesim.simulation.setup import Setup


def split_decision(setup: Setup, weights: Mapping[str, Array]) -> Finding | None:
    """Ends one more step, in which a single gradient is infinite."""
    graph, training = setup.graph, setup.job.training
    assert graph
    assert training
    trained = [graph.needs_gradient.intersection(held) for held in setup.partition.weights_on]
    holders = Counter(name for names in trained for name in names)
    # The sum of a tied gradient would carry the overflow to the other holders.
    name = min(holders, key=lambda each: (holders[each], weights[each].size, each))
    device = next(rank for rank, names in enumerate(trained) if name in names)

    run = PipelinedRun(setup, weights, Arithmetic(np.dtype(np.float32), Rounding("fp16")))
    for each in run.devices[device]:
        value = np.inf if each.rank == 0 else 0
        each.gradients.add(name, np.full_like(each.weights[name], value))
    run.end_step()
    updating = [each.number for each in run.ranks if trained[each.number] and not each.overflowed]
    if not (run.ranks[device].overflowed and updating):
        return None
    evidence = (
        f"With an overflow put into the gradient of {name}, device {device} skips the update and "
        f"halves its loss scale. Device {updating[0]} goes on to update its weights."
    )
    divergence = Divergence(training.steps, "norm", "overflow flag", updating[0], 1.0)
    return Finding(divergence, Diagnosis(Cause.OVERFLOW_DECIDED_LOCALLY, evidence))
