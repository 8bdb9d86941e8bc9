"""A framework's defaults for the keys that a scenario leaves out. Some depend on the job."""

from typing import Any, get_args

from pipesim.hardware.cluster import Cluster
from pipesim.model.graph import Graph
from pipesim.scenario import Scenario
from pipesim.scenario.runtime import PRESETS, Runtime, Traffic

_MEGATRON_LOSS_SCALE = 2.0**32


def with_presets(scenario: Scenario, graph: Graph | None, interleaves: bool) -> Scenario:
    """`graph` is None for profiled costs. `interleaves` is whether a rank has several stages."""
    runtime, training, dtype = scenario.runtime, scenario.training, graph and graph.dtype
    device_kind = Cluster.of(scenario).devices[0].kind if graph else None
    if runtime.framework == "paddle" and device_kind == "ipu":  # Paddle hands its graph to PopART
        runtime = runtime.model_copy(update={"framework": "popart"})
    framework = runtime.framework

    defaults: dict[str, Any] = dict(PRESETS[framework])
    if framework == "deepspeed" and dtype in ("fp32", "fp64") and scenario.parallel.zero == 0:
        # Its plain clip_grad_norm_ counts only the parameters of model-parallel rank 0.
        defaults["clip_norm"] = "first-stage"
    if device_kind in ("tpu", "ipu") or (device_kind, framework) == ("cpu", "generic"):
        # A compiled graph has its loss fused.
        defaults["cross_entropy"] = "fused"
    runtime = runtime.with_defaults(defaults)
    if framework == "megatron" and not interleaves:
        runtime = _without_pipeline_overlap(runtime)

    if training:
        is_megatron_fp16 = framework == "megatron" and dtype == "fp16"
        training = training.with_defaults(
            {
                # Plain PyTorch updates the weights in the format that they are stored in.
                "master_weights": framework != "pytorch",
                "loss_scale": _MEGATRON_LOSS_SCALE if is_megatron_fp16 else None,
            }
        )
    return scenario.model_copy(update={"runtime": runtime, "training": training})


def _without_pipeline_overlap(runtime: Runtime) -> Runtime:
    """Megatron turns `overlap_p2p_comm` off under plain 1F1B, whatever it is asked."""
    if not runtime.overlaps("pipeline"):
        return runtime
    rest = [each for each in get_args(Traffic) if each != "pipeline" and runtime.overlaps(each)]
    return runtime.model_construct(runtime.model_fields_set, **dict(runtime, overlap=rest or False))
