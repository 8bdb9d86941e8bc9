"""A result's tables, as text that is ready to be laid out."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from itertools import compress
from typing import Any, NamedTuple

from pipesim.outcome import Run
from pipesim.parity.result import Parity
from pipesim.report.summary import as_written
from pipesim.report.text import ABSENT, heading, layer_ranges, listing, value_of
from pipesim.simulation.estimate import Estimate


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]
    is_numeric: list[bool]
    """For each column."""


def tabulate(records: Iterable[Mapping[str, Any]]) -> Table:
    """Each value in the unit that its key names. A column with no value is left out."""
    listed = list(records)
    found = {key: None for record in listed for key in record}
    columns = {key: [record.get(key) for record in listed] for key in found}
    columns = {key: values for key, values in columns.items() if values.count(None) < len(values)}
    return Table(
        [heading(key) for key in columns],
        [[value_of(key, record.get(key)) for key in columns] for record in listed],
        [not any(isinstance(each, str | list) for each in values) for values in columns.values()],
    )


def transposed(table: Table) -> Table:
    """For a few rows with many columns. The first column becomes the headings."""
    headings, *rows = map(list, zip(table.headings, *table.rows, strict=True))
    return Table(headings, rows, [index > 0 for index in range(len(headings))])


def without(table: Table, column: str) -> Table:
    kept = [each != column for each in table.headings]
    headings, *rows = (list(compress(row, kept)) for row in (table.headings, *table.rows))
    return Table(headings, rows, list(compress(table.is_numeric, kept)))


def stages(estimate: Estimate) -> Table:
    trains, placement = estimate.job.trains, estimate.setup.partition.placement
    return tabulate(
        {
            "stage": index,
            "device": devices[0] if len(devices) == 1 else list(devices),
            "layers": ", ".join(layer_ranges(stage.layers)) or None,
            "forward_s": stage.forward_s,
            "backward_s": stage.input_grad_s + stage.weight_grad_s if trains else None,
            "activations_bytes": stage.activation_bytes if trains else None,
        }
        for index, (stage, devices) in enumerate(zip(estimate.stages, placement, strict=True))
    )


def devices(estimate: Estimate) -> Table:
    step_s = estimate.step_time_s
    return tabulate(
        {
            "device": device.rank,
            "stages": listing(estimate.setup.partition.stages_on[device.rank]),
            "busy_s": device.busy_s,
            "busy_share": device.busy_s / step_s if step_s else None,
            "peak_in_flight": device.peak_in_flight,
            "peak_memory_bytes": device.peak_memory_bytes,
            "capacity_bytes": device.capacity_bytes,
        }
        for device in estimate.devices
    )


def ties(estimate: Estimate) -> Table:
    return tabulate(
        {
            "weight": tie.weight,
            "used_by": listing(tie.layers),
            "devices": listing(tie.devices),
            "each_copy_bytes": tie.copy_bytes or None,
            "first_broadcast_s": tie.broadcast_s or None,
            "reduction_each_step_s": tie.reduction_s or None,
        }
        for tie in estimate.ties
    )


def operators(estimate: Estimate) -> Table:
    return tabulate(
        {
            "name": each.name,
            "operator": each.op,
            "count": each.count,
            "time_s": each.time_s,
            "share": each.share,
            "GFLOP": each.flops / 1e9,
            "moved_bytes": each.moved_bytes,
        }
        for each in estimate.by_op
    )


def checks(parity: Parity) -> Table:
    return tabulate(
        {
            "phase": check.phase,
            "tensors": check.tensors,
            "worst_tensor": check.worst_tensor or ABSENT,
            "error": float(f"{check.relative_error:.2g}"),
            "result": "agrees" if check.holds else "DIFFERS",
        }
        for check in parity.checks
    )


def strength(parity: Parity) -> Table:
    return tabulate(
        {
            "planted_fault": each.switch,
            "caught": each.caught,
            "named_as": each.named,
            "it_would_take": each.to_catch,
        }
        for each in parity.strength or ()
    )


def expectations(run: Run) -> Table:
    return tabulate(
        asdict(each)
        | {"expected": as_written(each.key, each.expected)}
        | {"found": as_written(each.key, each.found)}
        for each in run.expectations
    )
