"""Which of a module's results is trained on, and by which loss."""

from collections.abc import Callable

from pipesim.errors import ScenarioError
from pipesim.model.tracing.subject import BARE_OUTPUT
from pipesim.model.tracing.trace import Trace
from pipesim.scenario.training import LossEntry


def chosen_loss(loss: LossEntry, recorded: Trace) -> LossEntry:
    """Unless the scenario says otherwise, a module that returns a loss is trained on it."""
    uses = recorded.computed
    scalars = [name for name, use in uses.items() if use.value.differentiable and not use.shape]
    losses = [name for name in scalars if name == "loss" or name.startswith(BARE_OUTPUT)]
    others = [n for n, use in uses.items() if n not in scalars and use.value.layout.is_inexact]
    wants_own = loss.op == "own_loss" or not loss.states("op")
    if (name := loss.output) is None:
        preferred = losses if wants_own else []
        preferred += scalars if loss.op == "own_loss" else []
        name = [*preferred, *(n for n in others if n == "logits"), *others, *uses][0]
    if name in uses and not uses[name].value.layout.is_inexact:
        message = f"{name!r} holds integers, which have no gradient. Return logits or a loss."
        raise ScenarioError(message, "training.loss")
    op = "own_loss" if wants_own and name in scalars else loss.op
    if name in scalars and op != "own_loss":
        message = f"{name!r} is one number, which {op} cannot score. Use `own_loss`."
        raise ScenarioError(message, "training.loss.op")
    has_no_classes = name in uses and uses[name].shape[1:][-1:] in ((), (1,))
    if op == "cross_entropy" and has_no_classes:
        if loss.states("op"):
            message = f"{name!r} has no axis of classes to score. Use `squared_error`."
            raise ScenarioError(message, "training.loss.op")
        op = "squared_error"
    return loss.model_copy(update={"op": op, "output": name})


def batch_axes(
    loss: LossEntry, recorded: Trace, samples: int, trace_with: Callable[[int], Trace]
) -> dict[str, int]:
    """Targets come by sample, but logits may be [seq, batch, classes] or [batch * seq, classes].

    Where the shape leaves a doubt, a trace with one more sample shows which axis grows.
    """
    name = str(loss.output)
    if loss.op == "own_loss" and samples == 1:
        _refuse_squeezed(name, trace_with)
    if loss.op == "own_loss" or name not in recorded.outputs:
        return {}
    shape = recorded.outputs[name].shape
    is_by_sample = shape[:1] == (samples,)
    if is_by_sample and samples not in shape[1:-1]:
        return {}
    try:
        larger = trace_with(samples + 1).outputs[name].shape
        sizes = enumerate(zip(shape, larger, strict=False))
        axes = [axis for axis, (size, grown) in sizes if size != grown]
    except ScenarioError:  # its code is written for one batch size
        axes = [axis for axis, size in enumerate(shape) if size == samples] or [0]
    if not axes or shape[axes[0]] % samples:
        message = f"{name!r} is {list(shape)}, with no axis of samples for targets to follow."
        raise ScenarioError(f"{message} Name another output, or return a loss.", "training.loss")
    return {} if is_by_sample and axes[0] == 0 else {name: axes[0]}


def _refuse_squeezed(name: str, trace_with: Callable[[int], Trace]) -> None:
    """One sample's squeezed result looks like a loss, but grows with the batch."""
    try:
        shape = trace_with(2).outputs[name].shape
    except ScenarioError:  # its code is written for one batch size
        return
    if shape:
        message = f"{name!r} loses its axis of samples when there is one, as `squeeze()` does."
        advice = "Use `squeeze(-1)`, or two samples or more."
        raise ScenarioError(f"{message} {advice}", "batch.micro_batch_size")
