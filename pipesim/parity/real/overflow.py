"""Updates that a real fp16 run has skipped, because its gradients overflowed."""

from pipesim.parity.diagnosis.causes import Cause, Diagnosis
from pipesim.parity.diagnosis.findings import ErrorTable, Finding
from pipesim.parity.real.runs import RunFiles


def _skipped(run: RunFiles, step: int) -> dict[int, int]:
    """By rank, how many updates it has skipped up to this step."""
    return {
        r.number: r.steps[step].facts.skipped_steps
        for r in run.ranks
        if r.steps[step:] and r.steps[step].keys["grad"]
    }


def split_decision(run: RunFiles, step: int, table: ErrorTable) -> Finding | None:
    skipped = _skipped(run, step)
    if len(set(skipped.values())) < 2:
        return None
    least, most = (pick(skipped, key=skipped.__getitem__) for pick in (min, max))
    evidence = (
        f"By this step, GradScaler has skipped {skipped[most]} updates on device {most}, but "
        f"{skipped[least]} on device {least}."
    )
    divergence = table.reject("norm", "overflow flag", least, 1.0)
    return Finding(divergence, Diagnosis(Cause.OVERFLOW_DECIDED_LOCALLY, evidence))


def on_skipped_steps(run: RunFiles, reference: RunFiles, step: int) -> str | None:
    """After skipping different numbers of updates, two right runs are at different batches."""
    counts = [max(_skipped(each, step).values(), default=0) for each in (run, reference)]
    weights = [w for w in run.weights if w.has("grad", step)]
    has_recovered = all(each.gradient_norm(step) < float("inf") for each in weights) and any(
        rank.steps[step].facts.overflowed
        for each in (run, reference)
        for rank in each.ranks
        if rank.steps[step:]
    )
    if counts[0] == counts[1] and not (has_recovered and _has_fp16(run, reference)):
        return None
    return (
        "Gradients overflowed in fp16 and updates were skipped, so the runs may be at different "
        "batches. Start both with a lower loss scale."
    )


def _has_fp16(*runs: RunFiles) -> bool:
    return any("fp16" in dump.facts.formats for run in runs for dump in run.first_files)
