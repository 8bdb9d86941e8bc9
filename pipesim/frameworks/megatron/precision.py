"""Megatron's arguments for number formats and kernels."""

from typing import Any

from pipesim.frameworks.flags import Flag, Keys, SplitJob, choice, constant, only, switch, value
from pipesim.frameworks.settings import JobSettings

_FORMATS = {"fp32": "fp32", "bf16": "bf16", "fp16": "fp16"}
_FORMATS |= {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "fp8": "fp8", "uint8": "fp8"}
_BACKENDS = {
    "auto": None,
    "flash": None,
    "fused": "fused",
    "unfused": "unfused",
    "local": "unfused",
}
_WRITTEN_BACKENDS = {"flash-2": "flash", "fused": "fused", "unfused": "unfused"}


def _is_bf16(source: SplitJob) -> bool:
    return source.job.dtype == "bf16"


def _is_fp8(source: SplitJob) -> bool:
    return source.job.model.quantized == "fp8"


def _is_fp16(source: SplitJob) -> bool:
    return source.job.dtype == "fp16"


def _gradients_in(dtype: str, name: str) -> Flag[SplitJob]:
    return switch(name, {"runtime.gradient_dtype": dtype})


def _moment_dtype(source: SplitJob) -> str | None:
    return source.job.runtime.moment_dtype


def _narrows_moments(source: SplitJob) -> bool:
    return _moment_dtype(source) not in (None, "fp32")


def _read_moments(is_on: Any, settings: JobSettings) -> Keys:
    first, second = (settings.meaning(f"exp-avg{x}-dtype", _FORMATS, "fp32") for x in ("", "-sq"))
    if first != second or first == "fp8":
        settings.leave_out("exp-avg-dtype", "Both moments have one format, of 16 bits or more.")
    moments = "fp32" if "fp32" in (first, second) else second.replace("fp8", "bf16")
    gradients = settings.meaning("main-grads-dtype", _FORMATS, "fp32")
    keys = {"runtime.moment_dtype": moments, "runtime.gradient_dtype": gradients}
    return {key: each for key, each in keys.items() if each != "fp32"}


def _write_recipe(source: SplitJob) -> str:
    """Megatron's own default is delayed scaling, which `tensorwise` stands for when read."""
    return source.job.runtime.fp8_recipe or "tensorwise"


_RECIPES = {each: each for each in ("tensorwise", "blockwise", "mxfp8")}
_RECIPES |= dict.fromkeys(("delayed", "custom"), "tensorwise")
PRECISION: list[Flag[SplitJob]] = [
    switch("bf16", {"model.dtype": "bf16"}, {"model.dtype": "fp32"}),
    *only(_is_bf16, "bf16", _gradients_in("bf16", "grad-reduce-in-bf16")),
    *only(
        _is_fp16,
        "fp16",
        switch("fp16", {"model.dtype": "fp16"}),
        constant("initial-loss-scale", "training.loss_scale"),
        Flag("hysteresis", lambda s: 1),
        _gradients_in("fp32", "accumulate-allreduce-grads-in-fp32"),
    ),
    *only(
        _narrows_moments,
        "use-precision-aware-optimizer",
        Flag("use-precision-aware-optimizer", _narrows_moments, _read_moments),
        Flag("exp-avg-dtype", _moment_dtype),
        Flag("exp-avg-sq-dtype", _moment_dtype),
    ),
    *only(
        _is_fp8,
        "fp8-format",
        Flag(
            "fp8-format",
            lambda s: "hybrid" if _write_recipe(s) == "tensorwise" else "e4m3",
            lambda found, _: {"model.matmul_dtype": "fp8"},
        ),
        choice("fp8-recipe", "runtime.fp8_recipe", _RECIPES, absent="tensorwise")._replace(
            write=_write_recipe
        ),
    ),
]


def _read_attention(found: Any, settings: JobSettings) -> Keys:
    kernel = settings.meaning("attention-backend", _BACKENDS, "auto")
    if settings.get("transformer-impl") == "local" and not settings.get("use-flash-attn"):
        kernel = "unfused"
    elif not kernel and settings.get("flash-attention-version") == 2:
        kernel = "flash-2"
    return {"runtime.attention": kernel}


def _write_loss_fusion(source: SplitJob) -> bool | None:
    """The parser refuses Transformer Engine's in-place loss. The native fusion is the nearest, but
    it rounds the gradient to bf16 whatever the model's format."""
    return (source.job.runtime.cross_entropy == "fused" and _is_bf16(source)) or None


def _read_loss_kernel(is_fused: Any, settings: JobSettings) -> Keys:
    if is_fused and settings.get("cross-entropy-fusion-impl") == "te":
        return {"runtime.cross_entropy": "fused"}
    if is_fused:
        reason = "The native fusion is costed as the plain loss, whose fp32 logits it also keeps."
        settings.leave_out("cross-entropy-loss-fusion", reason)
    return {}


def _captures_step(source: SplitJob) -> bool:
    """Only a graph of the whole step can hold recomputed blocks."""
    return bool(source.get("training.recompute") == "full")


KERNELS: list[Flag[SplitJob]] = [
    Flag(
        "attention-backend",
        lambda s: _WRITTEN_BACKENDS.get(s.job.runtime.attention),
        _read_attention,
    ),
    Flag("flash-attention-version", lambda s: 2 if s.job.runtime.attention == "flash-2" else None),
    Flag("cross-entropy-loss-fusion", _write_loss_fusion, _read_loss_kernel),
    *only(
        lambda s: s.job.runtime.cuda_graphs,
        "cuda-graph-impl",
        value(
            "cuda-graph-impl",
            "runtime.cuda_graphs",
            write=lambda s: "full_iteration" if _captures_step(s) else "transformer_engine",
            kind=lambda settings, name: True,
        ),
        switch("no-check-for-nan-in-loss-and-grad", {}, when=_captures_step),
        # How many tokens an expert takes is known only as the step runs.
        Flag(
            "cuda-graph-modules",
            lambda s: ["attn"] if s.arch.moe and s.job.runtime.routing != "padded" else None,
        ),
    ),
]
