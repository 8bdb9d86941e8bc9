"""The `training` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_serializer, model_validator

from pipesim import limits
from pipesim.scenario.fields import Choice, Count, Positive, Section, Whole
from pipesim.scenario.layout import Parallel

RecomputedModule = Literal["core_attn", "mlp", "moe", "moe_act", "layernorm", "mla_up_proj"]


class LossEntry(Section):
    """The loss. The operator's name alone may stand for the whole mapping."""

    op: Choice[Literal["cross_entropy", "squared_error", "own_loss"]] = Field(
        "cross_entropy",
        description="Averaged over the targets of the whole batch. `own_loss`, the default for a "
        "module that returns one, is averaged over micro-batches.",
    )
    output: str | None = Field(
        None,
        description="The layer, or the module's output, that it reads. Default: the last layer.",
    )
    target: str = Field("target", description="The targets' name among the inputs and the data.")

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"op": value} if isinstance(value, str) else value


class Resume(Section):
    """A checkpoint that is saved under one layout and loaded under the scenario's."""

    step: Count = Field(
        lt=limits.TRAINING_STEPS, description="How many steps run before the checkpoint."
    )
    parallel: Parallel = Field(
        {},
        validate_default=True,
        description="The degrees of those steps. One that is left out is 1, not the scenario's.",
    )


class Training(Section):
    """How the model trains. Leave the section out for inference."""

    optimizer: Choice[Literal["sgd", "adamw"]] = Field(
        "adamw", description="With PyTorch's default settings."
    )
    lr: Positive = Field(1e-3, description="Learning rate.")
    weight_decay: Annotated[float, Field(ge=0)] | None = Field(
        None, description="As in PyTorch's optimizers. Default: 0.01 for `adamw`, 0 for `sgd`."
    )
    steps: Count = Field(
        2,
        le=limits.TRAINING_STEPS,
        description="Updates that are verified. With `resume`, the default is its `step` + 1.",
    )
    loss: LossEntry = Field(
        default_factory=lambda: LossEntry.model_validate({}), description="The loss."
    )
    aux_loss: Annotated[float, Field(ge=0)] | None = Field(
        None,
        description="The weight of the experts' balancing loss. Default: the config's if it sets "
        "`output_router_logits`, else 0.",
    )
    clip_grad_norm: Positive | None = Field(None, description="Largest global gradient norm.")
    recompute: Choice[Literal["none", "selective", "selective-op", "full"]] = Field(
        "none",
        description="What backward computes again: Megatron's `recompute_modules`; torchtitan's "
        "all but attention and every second matmul; or whole blocks.",
    )
    recompute_modules: list[Choice[RecomputedModule]] = Field(
        ["core_attn"],
        min_length=1,
        description="What `recompute: selective` computes again, by Megatron's names.",
    )
    master_weights: bool | None = Field(
        None, description="Keep fp32 weights beside 16-bit ones. Default: the framework's."
    )
    loss_scale: Positive | None = Field(
        None,
        description="In fp16: the first loss scale, halved at each overflow. Default: 2^32 under "
        "Megatron, else 65536.",
    )
    mtp_layers: Whole = Field(
        0,
        le=16,
        description="Multi-token-prediction layers that train, whatever a config says. Each is "
        "built as `model.transformer.extra_heads` describes.",
    )
    resume: Resume | None = Field(
        None, description="For `verify`: save the weights and the optimizer's state, and go on."
    )
    tokens: Positive | None = Field(
        None, description="A token budget, such as 300e9, for days and cost."
    )

    @model_validator(mode="after")
    def _goes_on_after_resume(self) -> Self:
        if self.resume and self.states("steps") and self.steps <= self.resume.step:
            least = self.resume.step + 1
            raise ValueError(f"no step is left after the resume. Set `steps` to {least} or more.")
        return self

    @model_serializer(mode="wrap")
    def _without_unstated_lr(self, dump: Any) -> dict[str, Any]:
        """The default serves only `verify`. Written out, it would pass for the user's own."""
        return {key: each for key, each in dump(self).items() if key != "lr" or self.states(key)}

    @property
    def first_loss_scale(self) -> float:
        return self.loss_scale or 2.0**16

    @property
    def decay_rate(self) -> float:
        if self.weight_decay is not None:
            return self.weight_decay
        return 0.01 if self.optimizer == "adamw" else 0.0
