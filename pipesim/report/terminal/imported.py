"""What `import` found."""

from rich.console import Console

from pipesim.api import estimate
from pipesim.importing.api import ImportedJob
from pipesim.report import summary
from pipesim.report.summary import Fact
from pipesim.report.terminal import show_facts, table
from pipesim.scenario.units import format_seconds
from pipesim.simulation.estimate import Estimate


def show_imported(console: Console, imported: ImportedJob) -> None:
    estimated = estimate(imported.scenario)
    if imported.measured_step_time_s is not None:
        _show_traced(console, imported, estimated, imported.measured_step_time_s)
    else:
        assert estimated.setup.graph
        model = Fact("Model", f"{estimated.setup.graph.parameters:,} parameters")
        layout = Fact("Layout", summary.layout(estimated))
        show_facts(console, [*summary.answers(estimated), *summary.rates(estimated), model, layout])
    show_facts(console, [*summary.left_out(imported), *summary.notes(imported)])


def _show_traced(
    console: Console, imported: ImportedJob, replayed: Estimate, measured_s: float
) -> None:
    times_s = {"replayed": replayed.step_time_s, "predicted": imported.predicted_step_time_s}
    others = [
        f"{how} {format_seconds(time_s)} ({time_s / measured_s - 1:+.1%})"
        for how, time_s in times_s.items()
        if time_s and measured_s
    ]
    step = Fact("Step time", f"measured {format_seconds(measured_s)}", ", ".join(others))
    show_facts(console, [step, Fact("Layout", summary.layout(replayed)), *summary.advice(replayed)])
    headings = ["Stage", "Rank", "Forward", "Backward"]
    if imported.predicted_step_time_s is not None:
        headings += ["Predicted forward", "Predicted backward"]
    rows = []
    for index, stage in enumerate(imported.stages):
        passes_s = (stage.measured_forward_s, stage.measured_backward_s)
        predicted_s = (stage.predicted_forward_s, stage.predicted_backward_s)
        cells = (format_seconds(each) for each in (*passes_s, *predicted_s) if each is not None)
        rows.append([index, imported.ranks[stage.device], *cells])
    console.print("", table(headings, rows), "")
