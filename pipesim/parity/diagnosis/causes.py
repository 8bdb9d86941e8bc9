"""The causes that a diagnosis can name: what each means, and how to mend it."""

from enum import StrEnum
from typing import NamedTuple

from pipesim.frameworks import FRAMEWORKS


class Cause(StrEnum):
    TIE_INIT_DIFFERS = "tie-init-differs"
    TIE_NOT_REDUCED = "tie-gradient-not-reduced"
    TIE_AVERAGED = "tie-gradient-averaged"
    TIE_SCALED_TWICE = "tie-gradient-scaled-twice"
    TIE_TWICE_IN_NORM = "tie-counted-twice-in-norm"
    TIE_OPTIMIZER_DIFFERS = "tie-optimizer-differs"
    TIE_COPIES_DIFFER = "tie-copies-differ"
    TIE_USE_DROPPED = "tie-use-dropped"
    REPLICA_NOT_REDUCED = "replica-gradient-not-reduced"
    EXPERT_SCALED = "expert-gradient-scaled"
    AUX_LOSS_SCALED = "aux-loss-scaled"
    GRADIENT_SCALED = "gradient-scaled"
    SAMPLES_REWEIGHTED = "samples-reweighted"
    OPTIMIZER_STATE_DIFFERS = "optimizer-state-differs"
    WEIGHTS_MISPLACED = "weights-misplaced"
    NOT_FINITE = "not-finite"
    MEAN_OF_MEANS = "mean-of-means"
    LOSS_NOT_SCALED = "loss-not-scaled"
    LOSS_SCALED_TWICE = "loss-scaled-twice"
    LOSS_SCALED_PER_STAGE = "loss-scaled-per-stage"
    CLIP_NORM_PER_STAGE = "clip-norm-per-stage"
    OVERFLOW_DECIDED_LOCALLY = "overflow-decided-locally"
    RECOMPUTE_RNG_DIFFERS = "recompute-rng-differs"
    BATCH_NORM = "batch-norm-per-micro-batch"
    SAMPLES_INTERACT = "samples-interact"
    STALE_WEIGHTS = "stale-weights"
    WEIGHTS_NOT_REFRESHED = "weights-not-refreshed"
    MICRO_BATCHES_SWAPPED = "micro-batches-swapped"
    MESSAGES_MISMATCHED = "messages-mismatched"
    TRANSFER_CORRUPTED = "transfer-corrupted"
    TENSOR_NOT_SENT = "tensor-not-sent"
    UNKNOWN = "unknown"


class Diagnosis(NamedTuple):
    cause: Cause
    evidence: str


class Advice(NamedTuple):
    message: str
    fix: str | None


ADVICE = {
    Cause.TIE_INIT_DIFFERS: Advice(
        "The copies of a tied weight do not start out equal.",
        "Broadcast the weight from its first holder after every initialiser and checkpoint load.",
    ),
    Cause.TIE_NOT_REDUCED: Advice(
        "A tied weight's copies do not all get the gradient of all its uses. The loss hides it.",
        "Before the update, sum the gradient (an all-reduce) over one group of all its holders.",
    ),
    Cause.TIE_AVERAGED: Advice(
        "A tied weight's gradient is averaged over its copies instead of summed.",
        "Reduce it with a sum, and do not divide by the size of the group.",
    ),
    Cause.TIE_SCALED_TWICE: Advice(
        "A weight that two stages of one device share is divided by the micro-batch count twice.",
        "Divide the loss by the number of micro-batches, not each stage's gradients "
        "(in PyTorch, scale_grads=False).",
    ),
    Cause.TIE_TWICE_IN_NORM: Advice(
        "A tied weight counts once for each copy in the gradient norm, so clipping is too strong.",
        "Leave every copy but the first out of the norm.",
    ),
    Cause.TIE_OPTIMIZER_DIFFERS: Advice(
        "The copies of a tied weight are updated in different ways, and drift apart.",
        "Give every copy the same optimizer, learning rate and weight decay.",
    ),
    Cause.TIE_COPIES_DIFFER: Advice(
        "The copies of a tied weight differ.",
        "Broadcast it once and sum its gradient over all holders in each step. To learn which of "
        "the two is missing, compare the first step with a reference.",
    ),
    Cause.TIE_USE_DROPPED: Advice(
        "One use of a tied weight adds nothing to its gradient. The loss hides it.",
        "Look for a detach() or a copy at one use, and for a kernel that overwrites the gradient "
        "where it should add to it.",
    ),
    Cause.REPLICA_NOT_REDUCED: Advice(
        "Ranks that replicate a weight each keep the gradient of their own tokens.",
        "All-reduce its gradient before the update: a sum over the tensor-parallel ranks under "
        "sequence parallelism, and a mean over the data-parallel ranks.",
    ),
    Cause.EXPERT_SCALED: Advice(
        "An expert sums the tokens of every rank, but is averaged over its own replicas only.",
        "Divide the experts' gradients by the whole data-parallel size, as for all other weights.",
    ),
    Cause.AUX_LOSS_SCALED: Advice(
        "The routers' auxiliary loss does not count as it does in the reference.",
        "Divide it by the number of micro-batches, like the main loss. Check that both runs give "
        "it the same weight, and take its statistics over the same tokens.",
    ),
    Cause.GRADIENT_SCALED: Advice(
        "Some gradients are an exact multiple of the reference's.",
        "Look at what divides or sums those gradients alone: a loss scale, a mean over "
        "micro-batches or ranks, a reduction that runs twice, or clipping.",
    ),
    Cause.SAMPLES_REWEIGHTED: Advice(
        "Some samples count more than others in the gradient, or not at all.",
        "Divide each micro-batch's loss once, by the count in the whole step. Do not divide or "
        "clear gradients that have already been accumulated.",
    ),
    Cause.OPTIMIZER_STATE_DIFFERS: Advice(
        "The gradients are right, but the optimizer's state is not the reference's.",
        "Keep one optimizer for the whole run. On a resume, load its moments and its step count "
        "for every weight, each copy of a tie included.",
    ),
    Cause.WEIGHTS_MISPLACED: Advice(
        "A layer holds the weights of another.",
        "When building or loading a stage, map its own layer numbers to the whole model's.",
    ),
    Cause.NOT_FINITE: Advice(
        "The run has a NaN or an infinity where the reference has none.",
        "Look for a division by a count of zero, as for a micro-batch with no targets, and for an "
        "overflow that did not skip the update.",
    ),
    Cause.MEAN_OF_MEANS: Advice(
        "Each micro-batch is averaged over its own targets, so those with few weigh too much.",
        "Sum the loss over targets, and divide once by the count in the whole batch.",
    ),
    Cause.LOSS_NOT_SCALED: Advice(
        "The gradients are summed over micro-batches and never divided by their number.",
        "Divide each micro-batch's mean loss by the number of micro-batches.",
    ),
    Cause.LOSS_SCALED_TWICE: Advice(
        "The gradients are divided by the number of micro-batches twice.",
        "Divide either the loss or the gradients (in PyTorch, scale_grads), not both.",
    ),
    Cause.LOSS_SCALED_PER_STAGE: Advice(
        "Every stage divides by the number of micro-batches, so earlier stages hardly learn.",
        "Divide only on the stage that computes the loss.",
    ),
    Cause.CLIP_NORM_PER_STAGE: Advice(
        "Clipping goes by the norm of one device's gradients, not of the whole model's.",
        "Sum the squared norms over the pipeline's ranks, counting a tie once, then clip.",
    ),
    Cause.OVERFLOW_DECIDED_LOCALLY: Advice(
        "After an fp16 overflow, some devices skip the update and others do not.",
        "Reduce the overflow flag (a maximum) over all ranks before deciding.",
    ),
    Cause.RECOMPUTE_RNG_DIFFERS: Advice(
        "A recomputed pass draws other dropout masks than the forward pass. The loss hides it.",
        "Save a copy of the random state in the forward pass, and restore it to recompute.",
    ),
    Cause.BATCH_NORM: Advice(
        "Batch norm sees one micro-batch, not the whole batch. This difference is inherent in "
        "micro-batching, and no fault of the layout.",
        "Use larger micro-batches, or a norm that works on one sample, such as layer norm. "
        "A scenario can accept it, by expecting this cause.",
    ),
    Cause.SAMPLES_INTERACT: Advice(
        "The model relates the samples of a batch to each other, as a contrastive loss does, and "
        "sees one micro-batch. This is inherent in micro-batching, and no fault of the layout.",
        "Use larger micro-batches, or gather the samples before relating them. "
        "A scenario can accept it, by expecting this cause.",
    ),
    Cause.STALE_WEIGHTS: Advice(
        "Weights are updated while the step is under way, so micro-batches meet stale weights of "
        "different ages. That is the nature of a schedule with no flush, such as PipeDream.",
        "For the gradients of one device, use a synchronous schedule, such as 1f1b.",
    ),
    Cause.WEIGHTS_NOT_REFRESHED: Advice(
        "The optimizer updates its master weights, but the model goes on with the old ones.",
        "Copy the master weights back to the model after every update.",
    ),
    Cause.MICRO_BATCHES_SWAPPED: Advice(
        "A micro-batch has taken another's place.",
        "Key inputs, buffers and targets by micro-batch, not by order of arrival.",
    ),
    Cause.MESSAGES_MISMATCHED: Advice(
        "A receive gets a tensor that was meant for another.",
        "Tag each transfer, or post the receives in the order of the peer's sends.",
    ),
    Cause.TRANSFER_CORRUPTED: Advice(
        "A tensor changes between its sender and its receiver.",
        "Wait for a send to finish before its buffer is freed or written again.",
    ),
    Cause.TENSOR_NOT_SENT: Advice(
        "A stage needs a tensor that never reaches it.",
        "Send every tensor that a later stage reads, those that skip a stage included.",
    ),
    Cause.UNKNOWN: Advice("It differs from the reference, in no known pattern.", None),
}


def fix_for(cause: Cause, framework: str) -> str | None:
    return FRAMEWORKS[framework].fixes.get(cause, ADVICE[cause].fix)
