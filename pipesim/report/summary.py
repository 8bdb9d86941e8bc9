"""What a result says in a few lines. The terminal, the page and notebooks all use these words."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeGuard

from pipesim.outcome import Expectation, Run, judge
from pipesim.parallel.mesh import AXES
from pipesim.parity.result import Parity
from pipesim.report.bottleneck import bottleneck
from pipesim.report.spans import Spans, served_in
from pipesim.report.text import abbreviated, count, listing, one_line, quantity, value_of
from pipesim.results import Result
from pipesim.scenario.expect import Expect
from pipesim.scenario.units import format_bytes, format_seconds
from pipesim.schedule.catalogue import WRITTEN, entry_for
from pipesim.search.advice import repair, speedups
from pipesim.search.other_schedules import other_schedules
from pipesim.simulation.estimate import DeviceEstimate, Estimate
from pipesim.simulation.overflow import as_options

if TYPE_CHECKING:
    from pipesim.importing.api import ImportedJob
    from pipesim.search.results import Plans, Shortfall

Tone = Literal["plain", "good", "doubtful", "bad"]

_VERDICTS: dict[str, tuple[str, Tone]] = {
    "pass": ("same results as on one device", "good"),
    "fail": ("results differ from one device's", "bad"),
    "inconclusive": ("a fault could go unseen", "doubtful"),
}
_MOST_TIES = 4
_MOST_SPEEDUPS = 2


class Fact(NamedTuple):
    label: str
    value: str
    detail: str = ""
    tone: Tone = "plain"
    paste: str = ""
    """Words for a shell, which are never wrapped."""

    @property
    def prose(self) -> str:
        return ", ".join(filter(None, (self.value, self.detail)))

    @property
    def text(self) -> str:
        return ": ".join(filter(None, (self.prose, self.paste)))


_NO_TENSORS = Fact("Parity", "not checked", "`model.costs` gives only times")


def answers(result: Result) -> list[Fact]:
    """Is it right, how fast is it, does it fit: those of the three that this result is about."""
    if isinstance(result, Run):
        right = _NO_TENSORS if result.parity is None else parity_verdict(result.parity)
        return [right, *answers(result.estimate)]
    if isinstance(result, Estimate):
        return [_speed(result), memory(result)]
    if isinstance(result, Parity):
        return [parity_verdict(result)]
    return list(_of_best_plan(result)) if _is_plans(result) else []


def _is_plans(result: Result) -> "TypeGuard[Plans]":
    """Without importing the class, which an estimate's short start could not afford."""
    return hasattr(result, "best_or_closest")


def _of_best_plan(result: "Plans") -> Iterator[Fact]:
    if result.shortfall:
        yield shortfall(result.shortfall)
        return
    best = result.plans[0]
    if result.parity is not None:
        yield parity_verdict(result.parity)
    yield from answers(best.estimate)
    details = ["and no layout is faster"] * result.optimal
    if best.speedup:
        gain = f"{best.speedup:.3g} times as fast as {result.baseline_name}"
        details.insert(0, gain.removeprefix("1 times "))
    yield Fact("Best", "plan 1", ", ".join(details))


def expect_line(result: Result) -> list[Fact]:
    """Whether the answers are those that the `expect` block asks for, if there is one."""
    if isinstance(result, Run):
        return _expect_fact(result.scenario.expect, result.expectations)
    if isinstance(result, Estimate):
        return _expect_fact(result.scenario.expect, judge(result.scenario.expect, estimate=result))
    if isinstance(result, Parity) and result.scenario:
        return _expect_fact(result.scenario.expect, judge(result.scenario.expect, parity=result))
    if _is_plans(result) and result.plans:
        return _expect_fact(result.plans[0].scenario.expect, result.expectations)
    return []


def _expect_fact(expect: Expect, expectations: Sequence[Expectation]) -> list[Fact]:
    if not expect.given():
        return []
    if missed := [unmet(each) for each in expectations if not each.holds]:
        return [Fact("Expect", "NOT MET", "; ".join(missed), "bad")]
    stated = [each for each in expectations if expect.states(each.key.partition(".")[0])]
    held = listing([f"{each.key} {_expected(each)}" for each in stated], last=", ")
    return [Fact("Expect", "met", f"the scenario expects {held}")] if held else []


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
    meaning, tone = _VERDICTS[parity.verdict]
    detail = f"{meaning} (simulated, not your code)"
    if parity.basis == "tensors":
        detail = "on the tensors of a real run"
    return Fact("Parity", parity.verdict.upper(), detail, tone)


def unexercised(parity: Parity) -> Iterator[Fact]:
    if parity.unexercised:
        yield Fact("Not tested", f"this run had no chance to show: {', '.join(parity.unexercised)}")


def losses(parity: Parity) -> Iterator[Fact]:
    if parity.losses:
        yield Fact("Losses", listing([f"{loss:.6g}" for loss in parity.losses], 12, last=", "))


def notes(result: Result) -> list[Fact]:
    return [Fact("Note", note) for note in getattr(result, "notes", ())]


def left_out(imported: "ImportedJob") -> list[Fact]:
    return [Fact("Left out", f"{flag}: {why}") for flag, why in imported.left_out.items()]


def diagnosis(parity: Parity) -> Iterator[Fact]:
    """What is wrong, and how to mend it. To offer a switch, it runs the check again."""
    if parity.verdict is not None:
        yield Fact("Finding", parity.message)
    if parity.cause:
        yield Fact("Cause", parity.cause, tone="bad")
    if first := parity.first_divergence:
        place = "" if first.device is None else f" on device {first.device}"
        what = ", ".join(dict.fromkeys([first.phase, one_line(first.tensor)]))
        where = f"step {first.step}, {what}{place}"
        yield Fact("Diverges", f"first at {where}", f"relative error {first.relative_error:.2g}")
    if parity.evidence:
        yield Fact("Evidence", parity.evidence)
    if parity.fix:
        yield Fact("Fix", parity.fix)
    if changes := repair(parity):
        yield Fact("Try", "with that fix, parity passes", paste=as_options(changes))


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


def _speed(estimate: Estimate) -> Fact:
    if served := served_in(estimate):
        from pipesim.report import serving

        return serving.throughput(served)
    detail = f"likely {value_of('step_time_range_s', estimate.step_time_range_s)}"
    detail += _measured(estimate, "step_time_s")
    return Fact("Step time", format_seconds(estimate.step_time_s), detail)


def memory(estimate: Estimate) -> Fact:
    if estimate.fits is None:
        return _NO_TENSORS._replace(label="Memory")
    fullest = fullest_device(estimate)
    peak, capacity = fullest.peak_memory_bytes or 0, fullest.capacity_bytes or 0
    detail = f"{format_bytes(peak)} of {format_bytes(capacity)} on device {fullest.rank}"
    if estimate.fits and (served := served_in(estimate)):
        from pipesim.report import serving

        detail = serving.room(served)
    if estimate.fit_is_close:
        detail += f"; a real run {'may not' if estimate.fits else 'just might'}"
    detail += _measured(estimate, "peak_memory_bytes")
    if not estimate.fits:
        return Fact("Memory", "DOES NOT FIT", detail, "bad")
    if estimate.fit_is_close:
        return Fact("Memory", "fits closely", detail, "doubtful")
    return Fact("Memory", "fits", detail, "good")


def _measured(estimate: Estimate, key: str) -> str:
    """What a real run took, and how far the estimate is from it."""
    real, own = getattr(estimate.scenario.measured, key, None), getattr(estimate, key)
    return f"; measured {value_of(key, real)} (estimate {own / real - 1:+.1%})" if real else ""


def rates(estimate: Estimate) -> Iterator[Fact]:
    """The figures that follow the answers."""
    if served := served_in(estimate):
        from pipesim.report import serving

        yield from serving.rates(served)
        return
    if estimate.samples_per_s:
        figures = [f"{quantity(estimate.samples_per_s)} samples/s"]
        if estimate.tokens_per_s:
            figures.insert(0, f"{quantity(estimate.tokens_per_s)} tokens/s")
        if estimate.mfu is not None:
            figures.append(f"MFU {estimate.mfu:.1%}")
        figures.append(f"bubble {estimate.bubble_fraction:.2%}")
        yield Fact("Throughput", figures[0], ", ".join(figures[1:]))
    if estimate.latency_s is not None:
        yield Fact("Latency", format_seconds(estimate.latency_s), "for the first micro-batch")
    if spread := estimate.step_time_spread:
        detail = f"p95 {format_seconds(spread.p95_s)}, over {count(spread.trials, 'trial')}"
        yield Fact("Jitter", f"median step {format_seconds(spread.median_s)}", detail)
    yield from _budget(estimate)


def advice(estimate: Estimate) -> Iterator[Fact]:
    """What is in the way, and the simulated changes that help."""
    if overflow := estimate.overflow:
        full = [device.rank for device in estimate.devices if device.overflows]
        all_full = f"Devices {listing(full)} overflow. " if full[1:] else ""
        yield Fact("Overflow", all_full + overflow.finding)
        for remedy in overflow.remedies:
            gain = f"fits in {format_bytes(remedy.peak_memory_bytes)}"
            yield Fact("Try", gain, f"at {remedy.speed}", paste=as_options(remedy.changes))
    elif served := served_in(estimate):
        from pipesim.report import serving

        yield from serving.advice(served)
    else:
        finding, ideas = bottleneck(Spans.of(estimate))
        yield Fact("Bottleneck", finding)
        for remedy in speedups(estimate, ideas)[:_MOST_SPEEDUPS]:
            gain = f"{1 - remedy.step_time_s / estimate.step_time_s:.0%} less time"
            yield Fact("Try", gain, remedy.speed, paste=as_options(remedy.changes))
    if others := other_schedules(estimate):
        times = (f"{name} {format_seconds(time_s)}" for name, time_s in others.items())
        yield Fact("Schedules", ", ".join(times))


def _budget(estimate: Estimate) -> Iterator[Fact]:
    prices = {"in all": estimate.cost, "a step": estimate.cost_per_step}
    costs = [f"{quantity(cost)} {what}" for what, cost in prices.items() if cost is not None]
    if estimate.days is not None and (training := estimate.job.training):
        tokens = f"for {abbreviated(training.tokens or 0)} tokens"
        yield Fact("Duration", f"{quantity(estimate.days)} days", tokens)
    if costs:
        yield Fact("Cost", costs[0], ", ".join(costs[1:]))


def details(estimate: Estimate) -> Iterator[Fact]:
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
        needs_more = result.fewest_devices > result.closest.estimate.job.world_size
        detail += f"; {count(result.fewest_devices, 'device')} would do"
        detail += "" if needs_more else " with the layout left open"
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
