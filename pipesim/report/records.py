"""A result's tables as lists of flat dictionaries, which `pandas.DataFrame` takes as they are."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pipesim.errors import ScenarioError, suggest
from pipesim.outcome import Run
from pipesim.report.palette import Activity
from pipesim.report.spans import NONE, Spans, estimate_in, memory_steps, rows, served_in
from pipesim.results import Result, plain
from pipesim.simulation.estimate import Estimate

Record = dict[str, Any]
Tables = dict[str, Callable[[], list[Record]]]


def records(result: Result, table: str | None = None) -> list[Record]:
    tables = tables_of(result)
    name = table or next(each for each in _MAIN_TABLES if each in tables)
    if name not in tables:
        raise ScenarioError(f"this result has no table {name!r}. {suggest(name, tables)}")
    return tables[name]()


def flat(value: Any, prefix: str = "") -> Record:
    """Nested keys are joined with dots."""
    record: Record = {}
    for key, item in plain(value).items():
        record |= flat(item, f"{prefix}{key}.") if isinstance(item, dict) else {prefix + key: item}
    return record


def _parts(result: Result) -> Iterator[tuple[str, Any]]:
    """Each field, and each field of the results inside it."""
    for field in fields(result):
        value = getattr(result, field.name)
        if isinstance(value, Result):
            yield from _parts(value)
        elif not field.metadata.get("python_only"):
            yield field.name, value


def summary(result: Result) -> Record:
    """The result's single values."""
    values = dict(_parts(result))
    if isinstance(result, Run):
        values["ok"] = result.ok
    if estimate := estimate_in(result):
        values |= {key: getattr(estimate, key) for key in ("peak_memory_bytes", "peak_in_flight")}
        values |= vars(estimate.serving) if estimate.serving else {}
        values["step_time_low_s"], values["step_time_high_s"] = estimate.step_time_range_s
    return {
        name: plain(value)
        for name, value in values.items()
        if value is None or isinstance(value, str | int | float | Path)
        if name != "serving"
    }


def tables_of(result: Result) -> Tables:
    tables: Tables = {"summary": lambda: [summary(result)]}
    for name, value in _parts(result):
        if isinstance(value, list) and all(map(_is_row, value)) and name not in _PROSE:
            tables[name] = partial(_flattened, value)
    if served := served_in(result):
        from pipesim.report import serving

        tables["stages"] = partial(_flattened, served.serving.stages)
        tables["requests"] = partial(serving.request_records, served)
        tables["batches"] = partial(serving.batch_records, served)
        tables["by_op"] = partial(_OF_A_STEP["by_op"], served)
    elif estimate := estimate_in(result):
        tables |= {name: partial(make, estimate) for name, make in _OF_A_STEP.items()}
    return tables


def _is_row(value: object) -> bool:
    return is_dataclass(value) or isinstance(value, Mapping)


def _flattened(table: list[Any]) -> list[Record]:
    """Without a row's scenario, which would add a hundred columns."""
    return [flat({k: v for k, v in plain(row).items() if k != "scenario"}) for row in table]


def _actions(estimate: Estimate) -> list[Record]:
    spans = Spans.of(estimate)
    columns = (spans.device, spans.activity, spans.stage, spans.micro_batch)
    return [
        {
            "action": name,
            "device": device,
            "activity": Activity(activity).label,
            "stage": None if stage == NONE else stage,
            "micro_batch": None if batch == NONE else batch,
            "start_s": start_s,
            "end_s": end_s,
        }
        for name, (device, activity, stage, batch, start_s, end_s) in zip(
            spans.names(), rows(*columns, spans.start_s, spans.end_s), strict=True
        )
    ]


def _transfers(estimate: Estimate) -> list[Record]:
    columns = Spans.of(estimate).transfers._asdict()
    del columns["producer"], columns["consumer"]
    return [dict(zip(columns, row, strict=True)) for row in rows(*columns.values())]


def _memory(estimate: Estimate) -> list[Record]:
    table = []
    for device in estimate.devices:
        if curve := device.memory:
            times_s, by_kind = memory_steps(curve, estimate.step_time_s)
            table += [
                {"device": device.rank, "time_s": time_s, "kind": kind, "size_bytes": int(size)}
                for kind, held in by_kind.items()
                for time_s, size in rows(times_s, held)
            ]
    return table


_MAIN_TABLES = ("plans", "rows", "devices", "checks", "summary")
_PROSE = ("warnings", "notes", "unexercised", "losses")
_OF_A_STEP: dict[str, Callable[[Estimate], list[Record]]] = {
    "actions": _actions,
    "transfers": _transfers,
    "memory": _memory,
    "by_op": lambda estimate: _flattened(estimate.by_op),
    "critical_path": lambda estimate: _flattened(estimate.critical_path),
}
