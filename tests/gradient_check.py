"""One check for any operator: its shapes, its costs and its gradients."""

import numpy as np
import pytest

from pipesim.ops.base import Context
from pipesim.ops.tensors import Spec, dense


def check_gradients(op, *operands):
    """Each operand is a shape to fill with random values, or an array to use as it is."""
    generator = np.random.default_rng(0)
    values = [generator.normal(size=each) if isinstance(each, tuple) else each for each in operands]
    specs = [
        Spec(each.shape, "fp64" if each.dtype.kind == "f" else each.dtype.name) for each in values
    ]
    context = Context(training=True)
    result, saved = op.forward(context, *values)
    output = op.output(*specs)
    assert output.shape == result.shape
    assert sum(kernel.moved_bytes for kernel in op.kernels(specs, output)) > 0

    upstream = np.asarray(generator.normal(size=result.shape))
    for index in (index for index, spec in enumerate(specs) if spec.is_float):
        wanted = [each == index for each in range(len(values))]
        gradients = op.backward(upstream, saved, wanted)
        assert [each is not None for each in gradients] == wanted
        assert all(kernel.flops >= 0 for kernel in op.gradient_kernels(specs, output, wanted))

        nudge = 1e-6 * generator.normal(size=values[index].shape)
        up, down = (
            op.forward(context, *values[:index], values[index] + each, *values[index + 1 :])[0]
            for each in (nudge, -nudge)
        )
        measured = np.sum(upstream * (up - down)) / 2
        assert np.sum(dense(gradients[index]) * nudge) == pytest.approx(measured, rel=1e-6, abs=0)
