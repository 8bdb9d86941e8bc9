"""What comes with pipesim: scenarios, devices and schedules."""

from dataclasses import dataclass
from typing import Any

from rich.console import Console

from pipesim.formats import FLOAT_FORMATS
from pipesim.hardware.device import PRESETS, find_device
from pipesim.report.summary import Fact
from pipesim.report.tables import tabulate
from pipesim.report.terminal import laid_out, show_facts
from pipesim.results import Result
from pipesim.scenario.document import Document
from pipesim.scenario.loading import bundled_scenarios
from pipesim.schedule.catalogue import SCHEDULES

Entries = list[dict[str, Any]]


@dataclass(kw_only=True)
class Listing(Result):
    scenarios: Entries | None = None
    devices: Entries | None = None
    schedules: Entries | None = None


def listing(kind: str | None = None) -> Listing:
    return Listing(
        scenarios=_scenarios() if kind in (None, "scenarios") else None,
        devices=_devices() if kind in (None, "devices") else None,
        schedules=_schedules() if kind in (None, "schedules") else None,
    )


def _scenarios() -> Entries:
    """The examples, and then the gallery of faults, which is a folder deeper."""
    paths = sorted(bundled_scenarios().items(), key=lambda entry: len(entry[1].parts))
    return [
        {"name": name, "description": Document.read(path).parse().get("description", "")}
        for name, path in paths
    ]


def _devices() -> Entries:
    return [
        {
            "name": device.name,
            "memory_bytes": device.memory,
            "peak_flops_per_s": max(map(device.peak_flops, FLOAT_FORMATS)),
            "memory_bytes_per_s": device.memory_bandwidth,
            "link_bytes_per_s": device.link.bandwidth,
            "devices_per_node": device.devices_per_node,
            "validated": device.checked is not None,
        }
        for device in (find_device(name, "") for name in PRESETS)
    ]


def _schedules() -> Entries:
    return [{"name": name, "description": entry.description} for name, entry in SCHEDULES.items()]


def show_listing(console: Console, result: Listing) -> None:
    if result.scenarios:
        _show_described(console, "Scenarios: pipesim run NAME, pipesim init NAME", result.scenarios)
    if result.devices:
        console.print("Devices: hardware.device", style="bold")
        console.print(laid_out(tabulate(map(_device_row, result.devices))), "")
    if result.schedules:
        _show_described(console, "Schedules: pipeline.schedule", result.schedules)


def _show_described(console: Console, title: str, entries: Entries) -> None:
    console.print(title, style="bold")
    show_facts(console, [Fact(each["name"], each["description"]) for each in entries])
    console.print()


def _device_row(device: dict[str, Any]) -> dict[str, Any]:
    return {
        "name": device["name"],
        "memory_bytes": device["memory_bytes"],
        "TFLOP/s": device["peak_flops_per_s"] / 1e12,
        "memory GB/s": device["memory_bytes_per_s"] / 1e9,
        "link GB/s": device["link_bytes_per_s"] / 1e9,
        "a node": device["devices_per_node"],
        "validated": device["validated"],
    }
