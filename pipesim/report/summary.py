"""What a result says in a few lines. The terminal, the page and notebooks all use these words."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

from pipesim.outcome import Expectation, Run
from pipesim.parallel.mesh import AXES
from pipesim.parity.result import Parity
from pipesim.report.bottleneck import bottleneck
from pipesim.report.spans import Spans, served_in
from pipesim.report.text import abbreviated, count, listing, one_line, quantity, value_of
from pipesim.results import Result
from pipesim.scenario.units import format_bytes, format_seconds
from pipesim.schedule.catalogue import WRITTEN, entry_for
from pipesim.search.other_schedules import other_schedules
from pipesim.simulation.estimate import DeviceEstimate, Estimate

if TYPE_CHECKING:
    from pipesim.search.results import Plans, Shortfall

Tone = Literal["plain", "good", "doubtful", "bad"]

_VERDICT_TONES: dict[str | None, Tone] = {"pass": "good", "fail": "bad", "inconclusive": "doubtful"}
_BASES = {
    "ideal": "the layout, not your code",
    "framework": "as modelled, not your code",
    "tensors": "from a real run",
}
_MOST_TIES = 4


class Fact(NamedTuple):
    label: str
    value: str
    detail: str = ""
    tone: Tone = "plain"

    @property
    def text(self) -> str:
        return ", ".join(filter(None, (self.value, self.detail)))


def outcome(run: Run) -> Fact:
    missed = [each.key for each in run.expectations if not each.holds]
    if missed:
        return Fact("Verdict", "FAILED", f"not as expected: {listing(missed)}", "bad")
    held = [f"{one_line(each.key)} {_expected(each)}" for each in run.expectations]
    detail = f"as expected: {listing(held)}" if held else "nothing was expected of it"
    return Fact("Verdict", "OK", detail, "good")


def unmet(expectation: Expectation) -> str:
    key, found = one_line(expectation.key), expectation.found
    return f"expected {key} {_expected(expectation)}, found {as_written(key, found)}"


def _expected(expectation: Expectation) -> str:
    return as_written(expectation.key, expectation.expected)


def as_written(key: str, value: object) -> str:
    """In a scenario file's words."""
    if value is None or isinstance(value, bool):
        return {None: "none", True: "true", False: "false"}[value]
    return value_of(key, value)


def parity_verdict(parity: Parity) -> Fact:
    if parity.verdict is None:
        return Fact("Parity", "not checked", parity.message)
    detail = f"basis: {parity.basis} ({_BASES[parity.basis]})"
    if parity.miniature:
        detail += ", on a miniature"
    return Fact("Parity", parity.verdict.upper(), detail, _VERDICT_TONES[parity.verdict])


def parity_line(parity: Parity) -> Fact:
    """The verdict, and how many causes could not have shown. `unexercised` names them."""
    verdict = parity_verdict(parity)
    if not parity.unexercised:
        return verdict
    return verdict._replace(detail=f"{verdict.detail}; {len(parity.unexercised)} unexercised")


def unexercised(parity: Parity) -> Iterator[Fact]:
    if parity.unexercised:
        yield Fact("Unexercised", f"could not have shown here: {', '.join(parity.unexercised)}")


def losses(parity: Parity) -> Iterator[Fact]:
    if parity.losses:
        yield Fact("Losses", listing([f"{loss:.6g}" for loss in parity.losses], 12, last=", "))


def notes(result: Result) -> list[Fact]:
    return [Fact("Note", note) for note in getattr(result, "notes", ())]


def diagnosis(parity: Parity) -> Iterator[Fact]:
    if parity.verdict is not None:
        yield Fact("Finding", parity.message)
    if parity.cause:
        yield Fact("Cause", parity.cause, tone="bad")
    if first := parity.first_divergence:
        place = "" if first.device is None else f" on device {first.device}"
        where = f"step {first.step}, {first.phase}, {one_line(first.tensor)}{place}"
        yield Fact("Diverges", f"first at {where}", f"relative error {first.relative_error:.2g}")
    if parity.evidence:
        yield Fact("Evidence", parity.evidence)
    if parity.fix:
        yield Fact("Fix", parity.fix)


def layout(estimate: Estimate) -> str:
    """Such as `8 x h100-sxm (pipeline 4 x data 2), 1f1b, training on 8 micro-batches of 2`."""
    if served := served_in(estimate):
        from pipesim.report import serving

        return serving.layout(served)
    job = estimate.job
    batches = count(job.micro_batches, "micro-batch", "micro-batches")
    if estimate.setup.layout.device_names():
        batches += f" of {job.batch.micro_batch_size:,}"
        batches += f" x {job.batch.seq:,} tokens" if job.batch.seq else ""
    batches = f"{job.batch.rounds:,} rounds of " * (job.batch.rounds > 1) + batches
    batches += f" (the last of {job.last_micro_batch_size:,})" * job.has_short_micro_batch
    work = f"{'training' if job.trains else 'inference'} on {batches}"
    stages = count(len(estimate.stages), "stage")
    return one_line(f"{hardware(estimate)}, {stages}, {schedule_name(estimate)}, {work}")


def hardware(estimate: Estimate) -> str:
    job = estimate.job
    degrees = {axis.key: getattr(job.parallel, axis.key) for axis in AXES if axis.name != "pp"}
    devices = count(job.world_size, "device")
    if kinds := estimate.setup.layout.device_names():
        devices = (
            f"{devices}, {listing(kinds)}" if kinds[1:] else f"{job.world_size:,} x {kinds[0]}"
        )
    if others := [f" x {name} {degree:,}" for name, degree in degrees.items() if degree > 1]:
        groups = {key: getattr(job.parallel, key) for key in ("expert", "expert_tensor")}
        others += [f", {name} {degree:,}" for name, degree in groups.items() if degree > 1]
        if job.parallel.zero and (shard := job.parallel.shard):
            others.append(f", shard {shard:,}")
        devices += f" (pipeline {job.pipeline_ranks}{''.join(others)})"
    return devices


def schedule_name(estimate: Estimate) -> str:
    entry = entry_for(estimate.job.pipeline.schedule)
    return "a written schedule" if entry is WRITTEN else entry.name


def headline(estimate: Estimate) -> Iterator[Fact]:
    if served := served_in(estimate):
        from pipesim.report import serving

        yield from serving.headline(served)
        return
    yield _step_time(estimate)
    if estimate.samples_per_s:
        rates = [f"{quantity(estimate.samples_per_s)} samples/s"]
        if estimate.tokens_per_s:
            rates.insert(0, f"{quantity(estimate.tokens_per_s)} tokens/s")
        if estimate.mfu is not None:
            rates.append(f"MFU {estimate.mfu:.1%}")
        yield Fact("Throughput", rates[0], ", ".join(rates[1:]))
    if estimate.fits is not None:
        yield memory(estimate)
    yield from _measured(estimate)
    yield from _budget(estimate)


def memory(estimate: Estimate) -> Fact:
    fullest = fullest_device(estimate)
    peak, capacity = fullest.peak_memory_bytes or 0, fullest.capacity_bytes or 0
    detail = f"{format_bytes(peak)} of {format_bytes(capacity)} on device {fullest.rank}"
    if estimate.fit_is_close:
        detail += "; that is close, within the estimate's own error"
    if estimate.fits:
        return Fact("Memory", "fits", detail, "doubtful" if estimate.fit_is_close else "good")
    return Fact("Memory", "DOES NOT FIT", detail, "bad")


def _measured(estimate: Estimate) -> Iterator[Fact]:
    """What a real run took, beside how far the estimate is from it."""
    labels = {"step_time_s": "Measured step", "peak_memory_bytes": "Measured peak"}
    for key, label in labels.items():
        if real := getattr(estimate.scenario.measured, key, None):
            own = getattr(estimate, key)
            detail = "" if own is None else f"the estimate is {own / real - 1:+.1%} off"
            yield Fact(label, value_of(key, real), detail)


def _step_time(estimate: Estimate) -> Fact:
    likely = value_of("step_time_range_s", estimate.step_time_range_s)
    details = [f"likely {likely}", f"bubble {estimate.bubble_fraction:.2%}"]
    if estimate.latency_s is not None:
        details.append(f"latency {format_seconds(estimate.latency_s)}")
    if spread := estimate.step_time_spread:
        median, slow = format_seconds(spread.median_s), format_seconds(spread.p95_s)
        details.append(f"over {count(spread.trials, 'trial')}: median {median}, p95 {slow}")
    return Fact("Step time", format_seconds(estimate.step_time_s), ", ".join(details))


def advice(estimate: Estimate) -> Iterator[Fact]:
    if served := served_in(estimate):
        from pipesim.report import serving

        yield from serving.advice(served)
        return
    if estimate.overflow:
        yield Fact("Overflow", estimate.overflow.message)
    yield Fact("Bottleneck", bottleneck(Spans.of(estimate)))
    if others := other_schedules(estimate):
        times = (f"{name} {format_seconds(time_s)}" for name, time_s in others.items())
        yield Fact("Instead", ", ".join(times))


def _budget(estimate: Estimate) -> Iterator[Fact]:
    prices = {"in all": estimate.cost, "a step": estimate.cost_per_step}
    costs = [f"{quantity(cost)} {what}" for what, cost in prices.items() if cost is not None]
    if estimate.days is not None and (training := estimate.job.training):
        tokens = f"for {abbreviated(training.tokens or 0)} tokens"
        yield Fact("Duration", f"{quantity(estimate.days)} days", tokens)
    if costs:
        yield Fact("Cost", costs[0], ", ".join(costs[1:]))


def particulars(estimate: Estimate) -> Iterator[Fact]:
    yield Fact("Layout", layout(estimate))
    if estimate.parameters is not None:
        yield Fact("Model", f"{abbreviated(estimate.parameters)} parameters")
    shown = [tie for tie in estimate.ties if tie.uses > 1][:_MOST_TIES]
    for tie in shown:
        detail = f"used by {listing(tie.layers)}, "
        if len(tie.devices) == 1:
            detail += f"one tensor on device {tie.devices[0]}"
        else:
            detail += f"a copy of {format_bytes(tie.copy_bytes)} on devices {listing(tie.devices)}"
        if tie.reduction_s:
            detail += f", reduced in {format_seconds(tie.reduction_s)}"
        yield Fact("Tie", one_line(tie.weight), detail)
    if others := len(estimate.ties) - len(shown):
        yield Fact(
            "Ties", f"{count(others, 'other weight' if shown else 'weight')} shared or copied"
        )
    best = max(estimate.devices, key=lambda device: device.arena_saved_bytes or 0)
    if best.arena_bytes and best.arena_saved_bytes:
        shared = f"activations share {format_bytes(best.arena_bytes)} on device {best.rank}"
        yield Fact("Buffers", shared, f"which saves {format_bytes(best.arena_saved_bytes)}")
    for validation in estimate.validation:
        yield Fact("Accuracy", one_line(validation.statement))


def shortfall(result: "Shortfall") -> Fact:
    detail = f"the leanest layout is {format_bytes(result.excess_bytes)} over"
    if result.fewest_devices:
        detail += f"; {count(result.fewest_devices, 'device')} would do"
    return Fact("Memory", "NOTHING FITS", detail, "bad")


def search_effort(result: "Plans") -> Fact:
    effort = result.effort
    detail = f"{effort.pruned:,} ruled out by bounds, {effort.simulated:,} simulated"
    if effort.passed_over:
        detail += f", {effort.passed_over:,} passed over"
    if result.optimal:
        detail += "; no layout is faster"
    elif result.lower_bound_s:
        detail += f"; no layout can beat {format_seconds(result.lower_bound_s)}"
    return Fact("Search", count(effort.candidates, "candidate"), detail)


def fullest_device(estimate: Estimate) -> DeviceEstimate:
    """For its capacity, since devices may differ."""
    return max(
        estimate.devices,
        key=lambda each: (each.peak_memory_bytes or 0) / (each.capacity_bytes or 1),
    )


def capacity_is_in_view(peak_bytes: int, capacity_bytes: int) -> bool:
    """A chart that reached up to a far larger capacity would show nothing but a flat line."""
    return 5 * peak_bytes > capacity_bytes
