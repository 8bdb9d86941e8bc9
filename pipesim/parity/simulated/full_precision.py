"""What 8-bit rows cost a recommendation model. No split is at fault for it."""

from collections.abc import Mapping

import numpy as np

from pipesim.job import Job
from pipesim.model.sources import build_graph
from pipesim.numerics.data import Feed, initial_weights
from pipesim.numerics.reference import run_reference
from pipesim.ops.base import Context
from pipesim.ops.tensors import Array
from pipesim.parity.diagnosis.measures import relative_error
from pipesim.parity.simulated.footprint import has_room


def error_against_fp32(job: Job, outputs: Mapping[str, Array]) -> float | None:
    """The outputs' relative distance from those of the same model, unsplit and unquantized.

    None unless that model can be had: a file of 8-bit rows does not hold it.
    """
    model = job.model
    assert model.recsys
    if model.recsys.quantize == "none" or model.weights not in (None, "random"):
        return None
    unquantized = model.recsys.model_dump(exclude_unset=True, exclude={"quantize", "scale_dtype"})
    wide = job.changed(model={"recsys": unquantized, "dtype": "fp32"})
    graph, precision = build_graph(wide.scenario), np.dtype(np.float32)
    if not has_room(graph.parameters * precision.itemsize):
        return None
    weights = initial_weights(graph, wide.seed, precision)
    batch = Feed(wide, graph, precision).batch(0)
    ((name, wanted),) = run_reference(graph, weights, batch, Context()).outputs.items()
    return relative_error(outputs[name], wanted)
