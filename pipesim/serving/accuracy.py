"""How far a serving estimate can be trusted, from the errors that the fit recorded."""

from math import exp, hypot

from pipesim.serving.constants import fitted
from pipesim.serving.deployment import Deployment
from pipesim.simulation.validation import Validation

_UNKNOWN_REACH = 0.1
"""A judgement of what each unmeasured trait adds to the range. They add in squares."""


def traits(deployment: Deployment) -> list[str]:
    """What sets a deployment apart, beside its device. Measurements vouch only for their own."""
    job, graph, stages = deployment.job, deployment.costs.graph, deployment.partition.devices
    applies = {
        job.engine.title: True,
        "a pipeline": stages > 1,
        "more than two stages": stages > 2,
        "tensor ranks": job.parallel.tensor > 1,
        f"{job.model.quantized} weights": job.model.quantized,
        "an attention window": 0 < deployment.pool.window < deployment.serving.longest_tokens,
        "experts": graph.expert_weights,
        "a latent cache": any(each.latent for each in deployment.kernels.values()),
        "several nodes": job.world_size > deployment.costs.cluster.devices_per_node,
        "a model under 3 B parameters": graph.parameters < 3e9,
        job.dtype: job.dtype not in ("bf16", "fp16"),
    }
    return [trait for trait, holds in applies.items() if holds]


def validations(deployment: Deployment) -> list[Validation]:
    errors, found = fitted()["errors"], []
    for name in dict.fromkeys(each.name for each in deployment.costs.cluster.devices):
        own = errors["devices"].get(name)
        unknown = [each for each in traits(deployment) if each not in (own or errors)["traits"]]
        reach = hypot(errors["reach"], *[_UNKNOWN_REACH] * (len(unknown) + (not own)))
        if own and not unknown:
            statement = (
                f"{name}: {own['left_out']:.1%} mean error in throughput and time per token on "
                f"{own['runs']} serving runs, with each one's source left out of the fit."
            )
            found.append(Validation(name, True, own["left_out"], None, exp(reach), statement))
        else:
            like = f" like this one ({', '.join(unknown)})" if own else ""
            statement = f"{name} has no measured serving run{like}, so its error is unknown."
            found.append(Validation(name, False, None, None, exp(reach), statement))
    return found
