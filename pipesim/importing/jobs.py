"""The scenario of a job's scripts, logs and configs."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from pipesim.api import load
from pipesim.errors import ScenarioError
from pipesim.frameworks.reading import SECTIONS, Reading, read_job
from pipesim.hardware.device import find_device
from pipesim.importing.logs import LoggedRun
from pipesim.importing.settings import GatheredSettings, from_config, from_log, from_script
from pipesim.importing.sources import Sources
from pipesim.job import Job
from pipesim.scenario.overrides import overridden
from pipesim.simulation.resolve import resolve

DEFAULT_DEVICE = "h100-sxm"
_MXFP8_DEVICE = "b200"
"""For a job in a format that the default lacks."""


class Options(NamedTuple):
    """What the user supplies beside the files."""

    devices: int | None
    device: str | None
    vocab: int | None
    variables: Mapping[str, str]


class ReadJob(NamedTuple):
    scenario: dict[str, Any]
    notes: list[str]
    left_out: dict[str, str]
    warnings: list[str]


def read(sources: Sources, options: Options) -> ReadJob:
    run = _chosen(sources.runs)
    settings = _settings(sources, run, options)
    reading = _reading(settings, options)
    is_mxfp8 = reading.keys.get("runtime.fp8_recipe") == "mxfp8"
    device = options.device or (_MXFP8_DEVICE if is_mxfp8 else DEFAULT_DEVICE)
    keys = _hardware(device, settings, options) | reading.keys
    job = _resolved(keys, settings)
    files = [*(each.file for each in sources.runs), *sources.scripts, *sources.configs]
    notes = [f"Imported from {', '.join(dict.fromkeys(path.name for path in files))}."]
    notes += reading.notes
    if (count := sum(bool(each.settings) for each in sources.runs)) > 1:
        which = "last that got past its warm-up" if run and run.is_timed else "last"
        notes.append(f"Of the {count} runs that were logged, this is the {which}.")
    if run and settings.devices not in (None, job.world_size):
        notes.append(f"The log's times are of {settings.devices:,} devices, so they are left out.")
    elif run:
        keys |= _measured(run, job)
        is_timed = "measured.step_time_s" in keys
        notes.append(
            f"The log {'gives the median' if is_timed else 'times no'} step after warm-up."
        )
    if not options.device:
        notes.append(f"The device is taken to be {device}; --device names another.")
    for name in options.variables:
        if not any(name in text for text in sources.scripts.values()):
            settings.remarks.append(f"No script has the variable {name}, so --var does not set it.")
    sections = overridden(dict.fromkeys(SECTIONS), keys)
    scenario = {name: section for name, section in sections.items() if section is not None}
    return ReadJob(scenario, notes, reading.left_out, list(dict.fromkeys(settings.remarks)))


def _settings(sources: Sources, run: LoggedRun | None, options: Options) -> GatheredSettings:
    if run and run.settings:
        return _with_script(from_log(run, sources), sources, options)
    if not (sources.scripts or sources.torchtitan):
        what = f"{run.file} has steps but no settings" if run else "DeepSpeed's JSON has no model"
        raise ScenarioError(f"{what}. Give the launch script or config too, or rank 0's whole log.")
    settings = from_script(sources, options.variables) if sources.scripts else from_config(sources)
    if run:
        settings.devices, settings.vocab = run.devices or settings.devices, run.vocab
    return settings


def _hardware(device: str, settings: GatheredSettings, options: Options) -> dict[str, Any]:
    """A job on part of one node says nothing about the node's size."""
    keys: dict[str, Any] = {"hardware.device": device}
    usual = find_device(device, "hardware.device").devices_per_node
    per_node = settings.devices_per_node or usual
    if per_node != usual and per_node < (options.devices or settings.devices or 0):
        keys["hardware.devices_per_node"] = per_node
    return keys


def _chosen(runs: list[LoggedRun]) -> LoggedRun | None:
    """The last that got past its warm-up. Steps in a file of their own are the last rank's."""
    whole = [run for run in runs if run.settings]
    loose = [run for run in runs if not run.settings and all(run.file != w.file for w in whole)]
    if whole and loose and not whole[-1].is_timed:
        peak_bytes = max(run.peak_memory_bytes for run in (whole[-1], *loose))
        return replace(whole[-1], steps=loose[-1].steps, peak_memory_bytes=peak_bytes)
    runs = whole or loose
    return next((run for run in reversed(runs) if run.is_timed), runs[-1] if runs else None)


def _with_script(logged: GatheredSettings, sources: Sources, options: Options) -> GatheredSettings:
    """The log has what really ran. A script adds what no log prints, and may have changed since."""
    if not sources.scripts:
        return logged
    with suppress(ScenarioError):  # the log does without it
        script = from_script(sources, options.variables)
        logged.deepspeed = logged.deepspeed or script.deepspeed
        logged.devices_per_node = script.devices_per_node
        script = replace(script, devices=script.devices or logged.devices, vocab=logged.vocab)
        ran, written = _reading(logged, options).keys, _reading(script, options).keys
        if differing := [key for key in written if ran.get(key, written[key]) != written[key]]:
            message = f"The script and the log differ in {', '.join(differing)}. The log counts."
            logged.remarks.append(message)
    return logged


def _reading(settings: GatheredSettings, options: Options) -> Reading:
    devices = options.devices or settings.devices
    try:
        return read_job(
            settings.framework,
            settings.values,
            devices=devices,
            vocab=options.vocab or settings.vocab,
            deepspeed=settings.deepspeed,
        )
    except ScenarioError as error:
        flag = "--" + error.key.lstrip("-").replace("_", "-")
        origin = settings.origins.get(flag) or settings.origins.get(error.key.rpartition(".")[2])
        is_switch = settings.values.get(flag[2:]) is True
        if origin and flag in settings.may_be_switches and not is_switch:
            # The unknown word after the flag may be further flags, and not its value.
            with suppress(ScenarioError):
                as_switch = replace(settings, values={**settings.values, flag[2:]: True})
                reading = _reading(as_switch, options)
                settings.remark_on_flags_in(origin)
                return reading
        key, message = error.key, error.message
        if origin:
            message = f"{origin.reason}. {origin.remedy}"
            if settings.takes_arguments and not origin.variable.isdecimal():
                message += " The script also takes arguments: --var 1=VALUE gives the first."
        elif not devices and "--devices" in message and (origin := settings.devices_origin):
            key, message = "", f"the count of devices {origin.reason}. Give --devices N."
        message = " ".join([message, *settings.remarks])
        raise ScenarioError(message, key, settings.file, settings.line) from None


def _resolved(keys: dict[str, Any], settings: GatheredSettings) -> Job:
    try:
        return resolve(load({}, keys)).job
    except ScenarioError as error:
        raise ScenarioError(error.message, error.key, settings.file, settings.line) from None


def _measured(run: LoggedRun, job: Job) -> dict[str, float | None]:
    tokens_per_device = job.global_batch_size * (job.batch.seq or 0) / job.world_size
    figures = {
        "measured.step_time_s": run.step_time_s(job.global_batch_size, tokens_per_device),
        "measured.peak_memory_bytes": run.peak_memory_bytes,
    }
    return {key: figure for key, figure in figures.items() if figure}
