"""What data-parallel replicas really shard, which is not always what `parallel.zero` says."""

from pipesim.scenario import Scenario


def effective_zero_stage(scenario: Scenario, dtype: str) -> int:
    """The ZeRO stage whose memory and traffic a training step has."""
    if keeps_unsharded(scenario) or has_bf16_optimizer(scenario, dtype):
        return 1
    return scenario.parallel.zero


def has_bf16_optimizer(scenario: Scenario, dtype: str) -> bool:
    """Under ZeRO 0, a DeepSpeed pipeline in bf16 gets a BF16_Optimizer, which shards its state."""
    is_deepspeed = scenario.runtime.framework == "deepspeed"
    return is_deepspeed and dtype == "bf16" and scenario.trains and scenario.parallel.zero == 0


def keeps_unsharded(scenario: Scenario) -> bool:
    """Only FSDP combines ZeRO 2 or 3 with a pipeline, and it neither reshards nor reduces between
    micro-batches. Each stage holds its whole weights and gradients until its last backward."""
    return scenario.parallel.zero > 1 and scenario.devices > 1 and scenario.trains
