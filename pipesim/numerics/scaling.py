"""Where a run divides by the number of micro-batches."""

from typing import NamedTuple, Self

from pipesim.job import Job


class Scaling(NamedTuple):
    """On top of each micro-batch's share of the loss. Right if `loss` x `gradients` is 1."""

    loss: float
    """On the gradient that a backward pass starts from."""
    received: float
    """On each gradient that a stage gets from a later one."""
    gradients: float
    """On a stage's weight gradients, once it has computed them all."""

    @classmethod
    def of(cls, job: Job) -> Self:
        runtime, count = job.runtime, job.micro_batches
        divides = runtime.loss_scaling != "none"
        return cls(
            loss=1 if divides and not runtime.scale_grads else count,
            received=1 / count if runtime.loss_scaling == "every-stage" else 1,
            gradients=1 / count if divides and runtime.scale_grads else 1,
        )


def loss_share(job: Job, targets_here: int, targets_in_step: int) -> float:
    """What a micro-batch's summed loss is multiplied by, to give its part of the step's loss."""
    if job.runtime.loss_scaling == "mean-of-means":
        return 1 / (max(1, targets_here) * job.micro_batches * job.replicas)
    return 1 / max(1, targets_in_step)
