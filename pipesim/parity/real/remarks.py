"""What a comparison of real tensors says beside its verdict: doubts, hints and notes."""

from collections.abc import Iterator

from pipesim.parity.diagnosis import names
from pipesim.parity.diagnosis.causes import Cause
from pipesim.parity.diagnosis.precision import Precision
from pipesim.parity.real import clipping
from pipesim.parity.real.among_ranks import result_with
from pipesim.parity.real.matching import Matching
from pipesim.parity.real.reference import unwrapped
from pipesim.parity.real.runs import HeldWeight, RunFiles
from pipesim.parity.result import Parity

_HIDDEN_FACTOR, _HIDDEN_RESIDUAL = 2, 2.5
"""In units of the expected error: about what the tests of `agreement` let through."""
_MOST_SLACK = 0.05


def result_for(matching: Matching, were_stated: bool) -> Parity:
    tied = [
        t for t in matching.placements if len(matching.uses(t)) > 1 or matching.reference.is_tied(t)
    ]
    ties = []
    for target in tied:
        own = list(dict.fromkeys(name for _, name in matching.uses(target)))
        ties.append(max(own, [*map(unwrapped, matching.reference.names[target])], key=len))
    return result_with(ties, were_stated)


def on_missing_ranks(matching: Matching) -> Iterator[str]:
    if (gap := matching.run.missing_rank) is not None:
        yield f"There is no file for rank {gap}. The other ranks match."
    sizes = matching.ranks_per_stage
    if len(set(sizes)) > 1 and not matching.run.is_recording:
        yield (
            f"Some stages have {max(sizes)} ranks and others {min(sizes)}, so a rank's file seems "
            "to be missing. The other ranks match."
        )


def on_what_was_not_compared(run: RunFiles, reference: RunFiles) -> Iterator[str]:
    steps = {rank.number: len(rank.steps) for rank in run.ranks if rank.steps[0].keys["grad"]}
    if len(set(steps.values())) > 1:
        least, most = (pick(steps, key=steps.__getitem__) for pick in (min, max))
        yield (
            f"Rank {least} has {_steps(steps[least])}, but rank {most} has {steps[most]}: it "
            "stopped updating, or its files are missing. Until then, the ranks match."
        )
    late = [
        name
        for rank in (*run.ranks, *reference.ranks)
        for dump in rank.steps[1 : min(run.steps, reference.steps)]
        for name in dump.names
        if dump.has("grad", name) and not rank.steps[0].has("weight", name)
    ]
    if late:
        yield (
            f"The first step does not have {names.listed(late)}, which later ones train, so they "
            "were not compared. The rest match. Keep all that trains in one module."
        )
    own, wanted = (
        any(dump.facts.recomputes_statistics for dump in each.first_files)
        for each in (run, reference)
    )
    if own != wanted:
        yield (
            f"The gradients match, but the {'run' if own else 'reference'} recomputes a batch "
            "norm, which updates its running statistics twice. Give it a momentum of 0 there."
        )


def _steps(count: int) -> str:
    return f"{count} step{'s' * (count != 1)}"


def on_other_weights(weights: list[HeldWeight], run: RunFiles) -> str:
    when = "" if run.is_recording else " Save both before the update."
    return (
        f"The runs start from different weights, so their results cannot be compared: "
        f"{names.listed([str(each) for each in weights])}. Load one checkpoint in both, or build "
        f"the whole model from one seed before splitting it.{when}"
    )


def on_doubtful(symptom: str, precision: Precision) -> str:
    wider = "fp32" if precision.is_narrow else "fp64"
    return (
        f"{symptom} That is more than {precision.format} usually rounds, but too little to be "
        f"sure of a fault. Running both in {wider} decides it."
    )


def on_coarse_logits(precision: Precision, reference: RunFiles) -> Iterator[str]:
    if precision.slack > _MOST_SLACK:
        size = reference.first_files[0].facts.output_size
        yield (
            f"The model's outputs are around {size:.3g}, where {precision.format} rounds them so "
            f"coarsely that right gradients can differ by {precision.expected_error:.0%}. Nothing "
            "differs by more. Running both in fp32 decides it."
        )


def on_method(
    matching: Matching, precision: Precision, compared: str, result: Parity
) -> Iterator[str]:
    run = matching.run
    ranks = f"{len(run.ranks)} rank{'s' * (len(run.ranks) > 1)}"
    limit = "" if precision.is_narrow else f", to a relative error of {precision.tolerance:.2g}"
    yield f"Compared {compared} of {ranks} as {precision.format}{limit}."
    if run.is_recording:
        yield "Dropout and torch.compile were turned off in both runs."
    if any(each.is_sampled for each in matching.all):
        yield "Large tensors were compared on a sample of their values, and by sums over all."
    if result.verdict == "pass" and clipping.may_hide_a_factor(run, matching.reference.files):
        yield "Clipping would hide a factor on all gradients. Turning it off in both decides that."
    if precision.is_narrow and result.verdict == "pass" and run.has("grad"):
        error = precision.expected_error
        yield (
            f"Rounding in {precision.format} could hide a factor within about "
            f"{_HIDDEN_FACTOR * error:.1%} of 1, or a difference under "
            f"{_HIDDEN_RESIDUAL * error:.1%}, "
            "such as a slight mean of means, a weak auxiliary loss or one micro-batch lost in "
            "hundreds. Running both in fp32 decides it."
        )
    elif precision.is_narrow and result.verdict == "pass":
        yield "Rounding could hide a difference of a few percent. Running both in fp32 decides it."


def warnings(matching: Matching) -> Iterator[str]:
    run, reference = matching.run, matching.reference.files
    if run.is_recording and reference.is_recording and run.steps != reference.steps:
        yield f"The run took {_steps(run.steps)}, and the reference {reference.steps}."
    if unused := [str(each) for each in matching.strays if not each.gradient_norm(0)]:
        yield f"Not in the reference, and left out: {names.listed(unused)}."


def unexercised(matching: Matching, micro_batches: int | None) -> list[str]:
    """Tensors do not say whether the run clipped, padded or recomputed."""
    stages = [[rank for rank, _ in matching.uses(target)] for target in matching.placements]
    has_copies = any(len(set(each)) > 1 for each in stages)
    shares = any(len(set(each)) < len(each) for each in stages)
    run = matching.run
    trains, several = run.has("grad") and matching.reference.files.has("grad"), micro_batches != 1
    is_hidden = clipping.may_hide_a_factor(run, matching.reference.files)
    could_show = {
        Cause.TIE_INIT_DIFFERS: has_copies and run.has("weight"),
        Cause.TIE_NOT_REDUCED: has_copies and trains,
        Cause.TIE_AVERAGED: has_copies and trains,
        Cause.TIE_TWICE_IN_NORM: has_copies and trains,
        Cause.TIE_SCALED_TWICE: shares and several and trains,
        Cause.MEAN_OF_MEANS: several and trains,
        Cause.LOSS_NOT_SCALED: several and trains and not is_hidden,
        Cause.LOSS_SCALED_PER_STAGE: several and trains,
        Cause.CLIP_NORM_PER_STAGE: len(run.ranks) > 1 and trains,
        Cause.RECOMPUTE_RNG_DIFFERS: trains and not run.is_recording,
    }
    if run.is_recording and not run.has("grad"):  # inference, which has no training faults
        could_show = {Cause.TIE_INIT_DIFFERS: could_show[Cause.TIE_INIT_DIFFERS]}
    return [cause.value for cause, shows in could_show.items() if not shows]
