"""A config for DeepSpeed 0.20.4, and a module that holds it to the planned partition."""

from math import log2
from typing import Any

from pipesim.exporting import retargeting, script
from pipesim.exporting.result import Export
from pipesim.job import Job
from pipesim.numerics.rank import FIRST_LOSS_SCALE
from pipesim.program.frameworks import limits
from pipesim.scenario.loading import load
from pipesim.simulation.setup import Setup, prepare

SWITCHES = retargeting.SOUND_SWITCHES

_FIRST_STAGE_CLIPPING = (
    "In fp32 under ZeRO 0, DeepSpeed clips by the first stage's norm alone. With "
    "`runtime.clip_norm: global`, the export makes it count every stage."
)
_UNSCALED_LOSS = (
    "The export runs ZeRO 1, which computes the same: in fp16 under ZeRO 0, DeepSpeed 0.20.4 "
    "divides the gradients by a loss scale that it never applied."
)


def export(source: Setup) -> Export:
    graph, switches = script.runnable_graph(source, "deepspeed"), dict(SWITCHES)
    if graph.dtype == "fp32" and source.job.parallel.zero == 0:
        switches["runtime.clip_norm"] = ("global", "first-stage")
    setup, notes = retargeting.retargeted(source, "deepspeed", switches)
    if setup.job.trains and graph.dtype == "fp16" and setup.job.parallel.zero == 0:
        setup = prepare(load(setup.scenario, {"parallel.zero": 1}))
        notes.append(_UNSCALED_LOSS)
    job, training = setup.job, setup.job.training
    faults = {
        "model.dtype": graph.dtype == "fp64" and "fp64",
        "training.loss_scale": _loss_scale_power(job) % 1 and "a scale that is no power of 2",
    }
    retargeting.refuse_first(faults, "DeepSpeed has no setting for {}.")
    retargeting.refuse_limits("deepspeed", limits(job, setup.partition))
    retargeting.refuse_overflow(setup)

    settings, is_pipelined = script.shared_settings(setup), job.parallel.zero < 2
    interval = int(bool(settings["recomputed"]))
    module = {"num_stages": job.pipeline_ranks, "activation_checkpoint_interval": interval}
    settings |= {
        "clip_norm": job.runtime.clip_norm,
        "module": module if is_pipelined else {},
        "config": _config(job),
    }
    templates = ["deepspeed", "deepspeed_pipeline" if is_pipelined else "deepspeed_plain"]
    clips_stages = training and training.clip_grad_norm and job.pipeline_ranks > 1
    clips_wrongly = clips_stages and job.runtime.clip_norm != "global"
    return Export(
        to="deepspeed",
        text=script.script("DeepSpeed", settings, templates),
        settings=settings | {"environment": {}},
        warnings=[_FIRST_STAGE_CLIPPING] if clips_wrongly else [],
        notes=notes,
        scenario=setup.scenario,
    )


def _loss_scale_power(job: Job) -> float:
    if job.training is None or job.model.dtype != "fp16":
        return 0
    return log2(job.training.loss_scale or FIRST_LOSS_SCALE)


def _config(job: Job) -> dict[str, Any]:
    size, training, zero = (
        job.batch.micro_batch_size,
        job.training,
        job.parallel.zero,
    )
    config: dict[str, Any] = {
        "train_batch_size": size * job.micro_batches * job.replicas,
        "train_micro_batch_size_per_gpu": size,
        "gradient_accumulation_steps": job.micro_batches,
        "zero_optimization": {"stage": zero},
    }
    if zero > 1:
        config["zero_optimization"]["overlap_comm"] = job.runtime.overlaps("data")
    else:  # the reentrant checkpoint fails on a layer that reads token ids
        config["pipeline"] = {"use_reentrant": False}
    if job.model.dtype in ("fp16", "bf16"):
        config[job.model.dtype] = {"enabled": True}
    if training is None:
        return config
    if job.model.dtype == "fp16":
        config["fp16"] |= {"initial_scale_power": int(_loss_scale_power(job)), "hysteresis": 1}
    if job.model.dtype == "bf16":  # or else each gradient is held twice
        config["bf16"]["immediate_grad_update"] = True
    if zero and training.optimizer == "sgd":
        config["zero_allow_untested_optimizer"] = True
    rate = {"lr": training.lr} if training.states("lr") else {}
    return config | {
        "gradient_clipping": training.clip_grad_norm or 0.0,  # left out, it would be 1
        "optimizer": {
            "type": script.OPTIMIZERS[training.optimizer],
            "params": rate | {"weight_decay": training.decay_rate},
        },
    }
