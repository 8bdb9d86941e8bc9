"""The `runtime` section: how the user's framework behaves."""

from typing import Annotated, Literal

from pydantic import Field

from pipesim.scenario.fields import Choice, Registered, Section

FRAMEWORKS = Registered("pipesim.frameworks", "FRAMEWORKS")
FrameworkName = Annotated[str, FRAMEWORKS]
Traffic = Literal["tensor", "data", "pipeline", "expert"]
StateFormat = Literal["fp32", "bf16", "fp16"]

_BESIDE_COMPUTE: list[Traffic] = ["data", "pipeline"]


class Remedies(Section):
    """What a training loop adds to one framework, as the switches of the same names."""

    tie_gradient: Choice[Literal["sum"]] | None = Field(None, description="Sum tied gradients.")
    tie_group: Choice[Literal["all"]] | None = Field(None, description="Over all their holders.")
    scale_grads: Literal[False] | None = Field(None, description="Divide the loss instead.")
    clip_norm: Choice[Literal["global"]] | None = Field(None, description="Over all ranks.")


class Runtime(Section):
    """`framework` sets every switch to that framework's behaviour; a switch beside it wins."""

    framework: FrameworkName = Field("generic", description="Whose defaults apply.")
    remedies: dict[FrameworkName, Remedies] = Field(
        {},
        description="By framework, switches that apply only while that one is named. `plan` writes "
        "here what it `requires`, so that another framework does not inherit it.",
    )
    tie_init: Choice[Literal["broadcast", "independent", "unloaded"]] = Field(
        "broadcast",
        description="How the copies of a tied weight start out: as the first holder's, from their "
        "own random draw, or as zeros because the checkpoint has nothing under their name.",
    )
    tie_gradient: Choice[Literal["sum", "none", "mean"]] = Field(
        "sum", description="How the copies' gradients are combined."
    )
    tie_group: Choice[Literal["all", "ends", "pairs"]] = Field(
        "all",
        description="Which holders combine their gradients: all, only those on the first and "
        "the last pipeline rank, or the first with each other in turn.",
    )
    tie_order: Choice[Literal["agreed", "per-rank"]] = Field(
        "agreed", description="Whether ranks reduce their ties in one order, or each in its own."
    )
    tie_optimizer: Choice[Literal["same", "different"]] = Field(
        "same", description="`different` gives the later copies SGD for AdamW, or the reverse."
    )
    tie_norm: Choice[Literal["once", "per-copy"]] = Field(
        "once", description="How often a tied weight counts in the gradient norm."
    )
    replica_gradient: Choice[Literal["sum", "none"]] = Field(
        "sum",
        description="Under sequence parallelism: whether tensor ranks sum the gradients of the "
        "weights that they replicate, such as the norms'.",
    )
    expert_gradient: Choice[Literal["global", "local"]] = Field(
        "global",
        description="Whether an expert's gradient is averaged over all ranks whose tokens it "
        "serves, or over its own replicas only.",
    )
    aux_loss_scaling: Choice[Literal["per-step", "per-micro-batch"]] = Field(
        "per-step",
        description="Whether the balancing loss's gradient is divided by the micro-batch count.",
    )
    loss_scaling: Choice[Literal["per-token", "mean-of-means", "none", "every-stage"]] = Field(
        "per-token", description="How micro-batch losses become the step's loss."
    )
    context_loss: Choice[Literal["global", "per-shard"]] = Field(
        "global",
        description="Whether context ranks count their targets together, or each divides by its "
        "own.",
    )
    empty_loss: Choice[Literal["zero", "nan"]] = Field(
        "zero", description="The loss of a micro-batch with no targets: nothing, or 0 / 0."
    )
    scale_grads: bool = Field(
        False,
        description="Divide each stage's gradients by the micro-batch count, not the loss. It "
        "does so in each of `batch.rounds`, to all that has accumulated.",
    )
    clip_norm: Choice[Literal["global", "per-stage", "first-stage"]] = Field(
        "global", description="Whose gradients make up the norm that is clipped."
    )
    decayed_weights: Choice[Literal["all", "matrices"]] = Field(
        "all", description="What weight decay applies to. `matrices` spares norms and biases."
    )
    recompute_rng: Choice[Literal["replay", "fresh"]] = Field(
        "replay", description="Whether a recomputed pass draws the same dropout masks."
    )
    overflow_check: Choice[Literal["global", "local"]] = Field(
        "global", description="In fp16: whether all ranks skip an update when one overflows."
    )
    weight_refresh: Choice[Literal["each-step", "never"]] = Field(
        "each-step", description="Whether the optimizer's weights are copied back to the model."
    )
    resume_state: Choice[Literal["whole", "by-local-name"]] = Field(
        "whole",
        description="At `training.resume`: whether each copy of a tied weight gets its optimizer "
        "state, or looks for it under its own name and finds none.",
    )
    send_buffer: Choice[Literal["held", "freed"]] = Field(
        "held", description="Whether a tensor's memory can be reused while it is being sent."
    )
    message_matching: Choice[Literal["tag", "order"]] = Field(
        "tag", description="Whether a receive gets its own message, or the peer's next one."
    )
    skip_tensors: Choice[Literal["sent", "dropped"]] = Field(
        "sent", description="Whether tensors that skip a stage are sent."
    )
    attention: Choice[Literal["flash", "fused", "flash-2", "flash-1", "unfused"]] = Field(
        "flash",
        description="Timing and memory only. `flash` and `fused` (cuDNN's) are the best kernel on "
        "the device, but under torchtitan on Hopper `flash` is PyTorch's backend of that name, "
        "FlashAttention 2. `flash-1` is 2023's, Triton's too. `unfused` stores the scores.",
    )
    cross_entropy: Choice[Literal["unfused", "fused", "chunked"]] = Field(
        "unfused",
        description="Timing and memory only: the framework's plain loss; one kernel, in place on "
        "the 16-bit logits; or the head and the loss on an eighth of the tokens at a time.",
    )
    compile: bool = Field(
        False, description="Timing and memory only: whether `torch.compile` fuses the kernels."
    )
    cuda_graphs: bool = Field(
        False, description="Timing only: whether the host replays kernels that it has captured."
    )
    gradient_dtype: Choice[StateFormat] | None = Field(
        None,
        description="Timing and memory only: the format in which gradients add up and are "
        "reduced. Default: the framework's.",
    )
    moment_dtype: Choice[StateFormat] | None = Field(
        None,
        description="Timing and memory only: the format of Adam's moments. Default: that of the "
        "weights that it updates.",
    )
    fp8_recipe: Choice[Literal["tensorwise", "rowwise", "blockwise", "mxfp8"]] | None = Field(
        None,
        description="Timing and memory only: which values share a scale in fp8. Default: the "
        "device's first.",
    )
    context_exchange: Choice[Literal["ring", "all-to-all", "all-gather"]] = Field(
        "ring",
        description="Timing and memory only: context ranks pass keys around beside compute, trade "
        "tokens for heads (Ulysses), or gather all keys before they attend.",
    )
    routing: Choice[Literal["learned", "balanced", "padded"]] = Field(
        "learned",
        description="Timing and memory only: the experts' load is as uneven as a trained router "
        "leaves it, is forced to be even, or is padded to a capacity of 1.",
    )
    expert_dispatch: Choice[Literal["all-to-all", "all-gather", "deepep"]] = Field(
        "all-to-all",
        description="Timing and memory only: a token is sent once for each of its experts, to "
        "every rank, or once to each node that has one of them.",
    )
    grouped_gemm: bool = Field(
        True, description="Timing only: whether one kernel multiplies for all of a rank's experts."
    )
    return_outputs: bool = Field(
        False,
        description="Memory only: whether the last stage keeps every micro-batch's output, as "
        "PyTorch's `schedule.step` does unless told not to.",
    )
    overlap: bool | list[Choice[Traffic]] = Field(
        _BESIDE_COMPUTE, description="Timing only: which traffic runs beside compute."
    )
    sends: Choice[Literal["async", "blocking"]] = Field(
        "async", description="Timing only: whether a send waits for its receive."
    )

    def overlaps(self, traffic: Traffic) -> bool:
        return self.overlap if isinstance(self.overlap, bool) else traffic in self.overlap
