"""A config for DeepSpeed 0.20.4, and a module that holds it to the planned partition."""

from pipesim.exporting import retargeting, script
from pipesim.exporting.result import Export
from pipesim.frameworks import flags
from pipesim.frameworks.deepspeed import FRAMEWORK as DEEPSPEED
from pipesim.scenario.loading import load
from pipesim.scenario.overrides import overridden
from pipesim.search.prepare import prepare
from pipesim.simulation.setup import Setup

_FIRST_STAGE_CLIPPING = (
    "In fp32 under ZeRO 0, DeepSpeed clips by the first stage's norm alone. With "
    "`runtime.clip_norm: global`, the export makes it count every stage."
)
_UNSCALED_LOSS = (
    "The export runs ZeRO 1, which computes the same: in fp16 under ZeRO 0, DeepSpeed 0.20.4 "
    "divides the gradients by a loss scale that it never applied."
)


def export(source: Setup) -> Export:
    graph = script.runnable_graph(source, "deepspeed")
    switches = {}
    if graph.dtype == "fp32" and source.job.parallel.zero == 0:
        switches["runtime.clip_norm"] = ("global", "first-stage")
    setup, notes = retargeting.retargeted(source, DEEPSPEED, switches)
    if any(DEEPSPEED.defects(setup.job)):
        setup = prepare(load(setup.scenario, {"parallel.zero": 1}))
        notes.append(_UNSCALED_LOSS)
    job, training = setup.job, setup.job.training
    retargeting.refuse_limits(DEEPSPEED, DEEPSPEED.limits(job, setup.partition))
    retargeting.refuse_overflow(setup)

    settings, is_pipelined = script.shared_settings(setup), job.parallel.zero < 2
    interval = int(bool(settings["recomputed"]))
    module = {"num_stages": job.pipeline_ranks, "activation_checkpoint_interval": interval}
    settings |= {
        "clip_norm": job.runtime.clip_norm,
        "module": module if is_pipelined else {},
        "config": overridden({}, flags.write(DEEPSPEED.flags, job, setup.partition)),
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
