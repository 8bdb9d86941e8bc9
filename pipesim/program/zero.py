"""What data-parallel replicas really shard, which is not always what `parallel.zero` says."""

from pipesim.job import Job


def effective_zero_stage(job: Job, dtype: str) -> int:
    """The ZeRO stage whose memory and traffic a training step has."""
    if keeps_unsharded(job) or has_bf16_optimizer(job, dtype):
        return 1
    return job.parallel.zero


def has_bf16_optimizer(job: Job, dtype: str) -> bool:
    """Under ZeRO 0, a DeepSpeed pipeline in bf16 gets a BF16_Optimizer, which shards its state."""
    is_deepspeed = job.runtime.framework == "deepspeed"
    return is_deepspeed and dtype == "bf16" and job.trains and job.parallel.zero == 0


def keeps_unsharded(job: Job) -> bool:
    """Only FSDP combines ZeRO 2 or 3 with a pipeline, and it neither reshards nor reduces between
    micro-batches. Each stage holds its whole weights and gradients until its last backward."""
    return job.parallel.zero > 1 and job.pipeline_ranks > 1 and job.trains
