"""From a path, a bundled name or a mapping to a Scenario."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipesim.arguments import type_checked
from pipesim.errors import ScenarioError, suggest
from pipesim.scenario.document import Document
from pipesim.scenario.overrides import overridden
from pipesim.scenario.root import Scenario
from pipesim.scenario.validation import validate

Source = Scenario | Mapping[str, Any] | str | os.PathLike[str]


def bundled_scenarios() -> dict[str, Path]:
    """By name. A wheel has them inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    folder = package / "scenarios"
    folder = folder if folder.is_dir() else package.parent / "scenarios"
    return {path.stem: path for path in sorted(folder.rglob("*.yaml"))}


@type_checked
def load(source: Source, overrides: Mapping[str, Any] | None = None) -> Scenario:
    """Read a scenario. `overrides` replaces nodes by dotted key, as `--set` does."""
    overrides = overrides or {}
    if isinstance(source, Scenario):
        if not overrides:
            return source
        return _build(source.stated(), overrides, source.folder, source._document)
    if isinstance(source, Mapping):
        return _build(source, overrides, Path.cwd(), None)
    path = _find(Path(source))
    document = Document.read(path)
    data = document.parse()
    if not isinstance(data, dict):
        found = "nothing" if data is None else f"a {type(data).__name__}"
        message = f"found {found}, but a scenario is a mapping with a `model` key."
        raise ScenarioError(message, file=document.name, line=1)
    return _build({"name": path.stem} | data, overrides, path.absolute().parent, document)


def _find(path: Path) -> Path:
    if len(path.parts) != 1 or os.path.isfile(path):  # noqa: PTH113 - never raises
        return path
    bundled = bundled_scenarios()
    if path.name in bundled:
        return bundled[path.name]
    if path.suffix or os.path.exists(path):  # noqa: PTH110
        return path
    hint = suggest(path.name, bundled)
    raise ScenarioError(f"{path} is neither a file nor a bundled scenario. {hint}")


def _without_defaults(data: Mapping[str, Any]) -> Mapping[str, Any]:
    """Undoes `Scenario.shown`. A value that was edited since counts as stated."""
    if not isinstance(defaults := data.get("defaults"), Mapping):
        return data

    def stated(node: Any, path: str) -> Any:
        if not isinstance(node, Mapping):
            return node
        return {
            key: stated(value, f"{path}{key}.")
            for key, value in node.items()
            if (f"{path}{key}", value) not in defaults.items() and f"{path}{key}" != "defaults"
        }

    scenario: Mapping[str, Any] = stated(data, "")
    return scenario


def _build(
    data: Any, overrides: Mapping[str, Any], folder: Path, document: Document | None
) -> Scenario:
    try:
        scenario = validate(Scenario, overridden(_without_defaults(data), overrides), folder)
    except ScenarioError as error:
        if document is None:
            raise
        if any(f"{error.key}.".startswith(f"{key}.") for key in overrides):
            raise ScenarioError(error.message, error.key, f"{document.name} (--set)") from None
        raise document.locate(error) from None
    scenario._document = document
    return scenario
