"""A job's files, gathered into the settings of its framework."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from pipesim.errors import ScenarioError
from pipesim.frameworks.megatron.spellings import parsed
from pipesim.frameworks.settings import Unknown
from pipesim.importing.logs import FrameworkName, LoggedRun
from pipesim.importing.scripts import Scripts
from pipesim.importing.shell.interpreter import Shell, file_name
from pipesim.importing.shell.state import MARK, UNSET, Ledger, MarkOrigin, plain, unknown_in
from pipesim.importing.sources import Sources, deepspeed_config, torchtitan_config


@dataclass
class GatheredSettings:
    """What `read_job` takes, and where it came from, for messages."""

    framework: FrameworkName
    values: Mapping[str, Any]
    file: str
    line: int | None = None
    deepspeed: dict[str, Any] | None = None
    devices: int | None = None
    devices_per_node: int | None = None
    vocab: int | None = None
    origins: dict[str, MarkOrigin] = field(default_factory=dict)
    """By flag, why its value is unknown or may be missing."""
    may_be_switches: set[str] = field(default_factory=set)
    """Flags before an unknown word, which is either their value or further flags."""
    devices_origin: MarkOrigin | None = None
    takes_arguments: bool = False
    """Whether the script reads one that was not given."""
    remarks: list[str] = field(default_factory=list)

    def remark_on_flags_in(self, origin: MarkOrigin) -> None:
        remedy = f" Give them with --var {origin.variable}=FLAGS." if origin.variable else ""
        self.remarks.append(f"Any flags in {origin.name} are unknown, and left out.{remedy}")


def from_log(run: LoggedRun, sources: Sources) -> GatheredSettings:
    settings = GatheredSettings(run.framework, run.settings, str(run.file), vocab=run.vocab)
    if run.lacks_last_arguments:
        message = "the arguments that this log prints are cut short. Give rank 0's whole log."
        raise ScenarioError(message, file=settings.file)
    world_size = str(run.settings.get("world_size"))
    devices = int(world_size) if re.fullmatch("[0-9]{1,9}", world_size) else run.devices
    return replace(settings, devices=devices, deepspeed=run.deepspeed or _given_deepspeed(sources))


def from_config(sources: Sources) -> GatheredSettings:
    path, text = _only(sources.torchtitan)
    config = _with_a_model(torchtitan_config(text, str(path)), str(path))
    return GatheredSettings("torchtitan", config, str(path))


def _with_a_model(config: dict[str, Any], file: str) -> dict[str, Any]:
    """torchtitan would train its debug model, which nobody means to import."""
    if not {"model", "model_spec"} & {name.partition(".")[0] for name in config}:
        raise ScenarioError("this config of torchtitan names no model.", file=file)
    return config


def from_script(sources: Sources, variables: Mapping[str, str]) -> GatheredSettings:
    scripts = Scripts(sources.scripts, sources.find_config, variables)
    launch, shell = scripts.launch(), scripts.shell
    settings = GatheredSettings("megatron", {}, launch.file, launch.line, remarks=[*shell.remarks])
    count, per_node = launch.processes
    settings.devices, settings.devices_per_node = (
        int(each) if each.isdecimal() else None for each in (count, per_node)
    )
    settings.devices_origin = shell.ledger.origin_in(count)
    origins = shell.ledger.origins.values()
    settings.takes_arguments = any(each.variable.isdecimal() for each in origins)
    arguments = _separated(launch.arguments)
    settings.may_be_switches = {plain(word) for word in launch.arguments if "=" not in word}
    values = _values(arguments, shell.ledger, settings)
    if launch.is_torchtitan:
        name, text = _named_config(arguments, "--job.config-file", shell, sources.torchtitan)
        if text is None:
            raise ScenarioError(
                f"this starts torchtitan, whose sizes are in {name or 'its config'}. Give the TOML "
                "file too, or what --print-config prints.",
                file=launch.file,
                line=launch.line,
            )
        config = torchtitan_config(shell.ledger.shown(text), name)
        config = _with_a_model(config | _overrides(values), name)
        return replace(settings, framework="torchtitan", values=config)
    name, text = _named_config(arguments, "--deepspeed-config", shell, sources.deepspeed)
    if text is not None:
        config = deepspeed_config(re.sub(rf"(?<=\d){UNSET.pattern}+", "", text), name)
        settings.deepspeed = _with_unknowns(config, shell.ledger, settings)
    elif name:
        settings.remarks.append(f"DeepSpeed's {name} was not given, so only the flags count.")
    return replace(settings, values=values)


def _separated(words: list[str]) -> list[str]:
    """With each flag spelled with dashes, and apart from its value."""
    separated = []
    for word in words:
        if flag := re.fullmatch(rf"(--[\w.-]+{UNSET.pattern}*)[= ](.*)", word, re.DOTALL):
            separated += [flag[1].replace("_", "-"), flag[2]]
        else:
            separated.append(word.replace("_", "-") if word.startswith("--") else word)
    return separated


def _values(arguments: list[str], ledger: Ledger, settings: GatheredSettings) -> Mapping[str, Any]:
    words, flag = list[str](), ""
    for word in arguments:
        origin = ledger.origin_in(word)
        is_flag = word.startswith("--")
        is_value = words[-1:] == [flag] and not is_flag
        if origin and unknown_in(word) and not is_value:
            if is_flag or "path" not in flag:
                settings.remark_on_flags_in(origin)
            continue
        if is_flag:
            flag = plain(word)
            settings.origins.pop(flag, None)
        # Arithmetic takes an unset variable as 0.
        is_unknown = origin and (unknown_in(word) or plain(word) in ("", "0"))
        if origin and (is_flag or is_unknown):
            settings.origins[flag] = origin
        words.append(Unknown(origin.name) if origin and is_unknown else plain(word))
    return parsed(words)


def _with_unknowns(config: Any, ledger: Ledger, settings: GatheredSettings, key: str = "") -> Any:
    if isinstance(config, dict):
        return {k: _with_unknowns(each, ledger, settings, str(k)) for k, each in config.items()}
    if isinstance(config, str) and (origin := ledger.origin_in(config)):
        settings.origins[key] = origin
        return Unknown(origin.name)
    return config


def _overrides(values: Mapping[str, Any]) -> dict[str, Any]:
    """torchtitan's `--section.key value`, and `--section.no-key` for false."""
    overrides = {}
    for flag, value in values.items():
        section, _, key = flag.lstrip("-").replace("-", "_").rpartition(".")
        if value is True and key.startswith("no_"):
            key, value = key.removeprefix("no_"), False
        overrides[f"{section}.{key}"] = value
    return overrides


def _named_config(
    arguments: list[str], flag: str, shell: Shell, given: Mapping[Path, str]
) -> tuple[str, str | None]:
    """What the script wrote there, or else the given file, whatever its name."""
    path = {plain(name): value for name, value in pairwise(arguments)}.get(flag, "")
    name = file_name(path)
    written = shell.written.get(name)
    if written and MARK.sub("", written).strip():
        return shell.ledger.shown(name), written
    if given:
        named = {each: text for each, text in given.items() if each.name == name}
        file, text = _only(named or given)
        return str(file), shell.cleaned(text)
    return shell.ledger.shown(name), shell.find_file(path)


def _given_deepspeed(sources: Sources) -> dict[str, Any] | None:
    if not sources.deepspeed:
        return None
    path, text = _only(sources.deepspeed)
    return deepspeed_config(text, str(path))


def _only(files: Mapping[Path, str]) -> tuple[Path, str]:
    first, *others = files
    if others:
        raise ScenarioError(f"{first} and {others[0]} are configs of two jobs. Give one.")
    return first, files[first]
