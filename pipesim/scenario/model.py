"""The `model` section: where the graph and its weights come from."""

from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from pipesim import limits
from pipesim.formats import QUANTIZED_BYTES, FloatName, QuantizedName
from pipesim.scenario.fields import (
    Choice,
    Count,
    FloatFormat,
    LocalPath,
    Positive,
    Seconds,
    Section,
    Share,
    Whole,
    local_path,
)
from pipesim.scenario.layers import InputEntry, LayerEntry
from pipesim.scenario.module import HOW_TO_GIVE, TorchModule
from pipesim.scenario.recsys import Recsys
from pipesim.scenario.transformer import Transformer

SOURCES = ("layers", "transformer", "huggingface", "module", "onnx", "recsys", "costs")


class ProfiledTimes(Section):
    """Profiled times for one micro-batch: one value, or a list with one for each stage."""

    forward: Seconds | list[Seconds] = Field(description="The forward pass.")
    input_grad: Seconds | list[Seconds] | None = Field(None, description="The input gradient.")
    weight_grad: Seconds | list[Seconds] | None = Field(None, description="The weight gradient.")
    transfer: Seconds = Field(0.0, description="Delay on each hop between devices; never queues.")
    send: Seconds = Field(0.0, description="How long a device stalls after a pass that sends.")
    load: Seconds | list[Seconds] | None = Field(
        None, description="Once a step, before the device's first pass: loading the batch."
    )
    load_each: Seconds | list[Seconds] | None = Field(
        None, description="Before each forward pass: loading its micro-batch."
    )
    update: Seconds | list[Seconds] | None = Field(
        None, description="Once a step, after the device's last pass: reductions and the optimizer."
    )
    slow_devices: dict[Whole, Positive] = Field(
        {},
        description="How many times slower each pipeline rank was than its peers. The times "
        "include that, so it only tells a slow rank from a heavy stage.",
    )


class Lora(Section):
    """Low-rank adapters beside linear layers. All else is frozen."""

    rank: Count = Field(8, description="The inner width of each adapter.")
    targets: list[str] | None = Field(
        None,
        min_length=1,
        description="Hugging Face module names, such as `q_proj`. Default: every linear layer "
        "of the blocks.",
    )
    alpha: Positive | None = Field(
        None, description="An adapter's output is scaled by this over `rank`. Default: `rank`."
    )

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank

    @field_validator("targets", mode="before")
    @classmethod
    def _from_text(cls, targets: Any) -> Any:
        """As PEFT's command lines take them."""
        if isinstance(targets, str):
            targets = targets.replace(",", " ").split()
        return None if targets == ["all-linear"] else targets


class Model(Section):
    """The model. Give exactly one source."""

    layers: list[LayerEntry] | None = Field(
        None, min_length=1, max_length=limits.LAYERS, description="An explicit graph."
    )
    inputs: dict[str, InputEntry] | None = Field(
        None, description="The inputs of `layers`, or the arguments of a traced model, by name."
    )
    transformer: Transformer | None = Field(None, description="A transformer by its sizes.")
    huggingface: str | dict[str, Any] | None = Field(
        None, description="A hub id, a folder, a `config.json`, or a config with `model_type`."
    )
    module: TorchModule = Field(
        None, description="An `nn.Module`. Never in a file: give it in Python, or with `--module`."
    )
    trace: bool = Field(
        False, description="Trace `huggingface` in PyTorch, even if it has a family of its own."
    )
    onnx: LocalPath | None = Field(None, description="An ONNX file, for inference.")
    recsys: Recsys | None = Field(None, description="A recommendation model by its sizes.")
    costs: ProfiledTimes | None = Field(None, description="No model, only profiled stage times.")
    weights: str | None = Field(
        None, description="`random` (the default), `pretrained`, or a safetensors path."
    )
    dtype: FloatFormat | None = Field(None, description="Default: the source's, else `fp32`.")
    matmul_dtype: Choice[Literal[FloatName, QuantizedName]] | None = Field(
        None,
        description="Timing and memory only: `fp8` quantizes the operands of the blocks' linear "
        "layers. Serving also takes `fp4`, and stores the weights so. Default: `dtype`.",
    )
    dropout: Share | None = Field(None, description="A rate that overrides the source's.")
    frozen: list[str] = Field(
        [],
        description="Weights that do not train, by our names or Hugging Face's. `*` matches "
        "anything, `block.0-3` is a range, and a leading `!` takes weights out again.",
    )
    lora: Lora | None = Field(None, description="Train low-rank adapters only.")

    @property
    def source(self) -> str:
        return next(name for name in SOURCES if getattr(self, name) is not None)

    @property
    def quantized(self) -> str | None:
        """The matmuls' format, if it is not the model's own."""
        return self.matmul_dtype if self.matmul_dtype in QUANTIZED_BYTES else None

    @field_validator("huggingface")
    @classmethod
    def _prefer_local_copy(cls, name: Any, info: ValidationInfo) -> Any:
        if not isinstance(name, str):
            return name
        path = local_path(name, info)
        is_path = name.endswith(".json") or name.startswith((".", "~")) or path.exists()
        return str(path) if is_path else name

    @field_validator("weights")
    @classmethod
    def _resolve_weights(cls, name: str | None, info: ValidationInfo) -> str | None:
        if name is None or name.lower() in ("random", "pretrained"):
            return name and name.lower()
        return str(local_path(name, info))

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        given = [name for name in SOURCES if getattr(self, name) is not None]
        if self.inputs and not given:
            raise ValueError(f"has `inputs`, but no `layers` and no module. {HOW_TO_GIVE}")
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise ValueError(f"give exactly one of {', '.join(SOURCES)}; found {found}.")
        needs_inputs = given[0] in ("layers", "module")
        if needs_inputs and not self.inputs:
            raise ValueError(f"`inputs` and `{given[0]}` go together. Give both or neither.")
        if self.inputs is not None and not needs_inputs and self.huggingface is None:
            raise ValueError("`inputs` and `layers` go together. Give both or neither.")
        if self.layers and any(each.dtype == "bool" for each in (self.inputs or {}).values()):
            raise ValueError("only a traced module takes a `bool` input. Use `float`.")
        if self.trace and self.huggingface is None:
            raise ValueError("`trace` applies only to `huggingface`. Remove it.")
        if self.costs and (self.weights or self.dtype or self.dropout or self.frozen):
            raise ValueError("`costs` has no tensors. Remove weights, dtype, dropout and frozen.")
        if self.costs and self.matmul_dtype:
            raise ValueError("`costs` has no matmuls. Remove matmul_dtype.")
        if self.lora and (self.costs or self.onnx):
            raise ValueError(f"`lora` needs layers that train, and `{self.source}` has none.")
        return self
