"""A digest for each point of a sweep, of all that its row depends on.

That is the version, the point's scenario, and what the scenario's names stand for: a config's
sizes, a device's figures, the bytes of other files. Each section is digested once for each
combination of the axes inside it, and each file is read once, so a large grid stays cheap.
"""

import json
import os
from collections.abc import Callable, Iterable
from functools import cache
from hashlib import file_digest, sha256
from itertools import product
from pathlib import Path
from typing import Any

from pipesim.errors import ScenarioError, require_extra
from pipesim.hardware.device import find_device
from pipesim.model.importers import hub, huggingface
from pipesim.model.sources import checkpoint_files
from pipesim.results import plain
from pipesim.scenario.hardware import Hardware
from pipesim.scenario.layout import Batch, Pipeline
from pipesim.scenario.model import Model
from pipesim.scenario.overrides import overridden
from pipesim.scenario.validation import validate
from pipesim.schedule.catalogue import SCHEDULES
from pipesim.search.sweep.grid import Grid
from pipesim.version import __version__

ID_PATTERN = r"p[0-9a-f]{16}"
"""It starts with a letter, lest a spreadsheet read it as a number."""

_LABELS = {"name", "description"}
"""No figure depends on these."""


def row_ids(grid: Grid, verifies: bool) -> list[str]:
    """In the grid's order."""
    resolver, keys = _Resolver(grid.folder, verifies), list(grid.axes)
    sections = []
    for name in sorted({*map(_section_of, keys), *(grid.base.keys() - _LABELS)}):
        inside = [axis for axis, key in enumerate(keys) if _section_of(key) == name]
        digests = {}
        for places in product(*(range(len(grid.axes[keys[axis]])) for axis in inside)):
            values = {keys[a]: grid.axes[keys[a]][p] for a, p in zip(inside, places, strict=True)}
            digests[places] = resolver.digest(name, grid.base.get(name), values)
        sections.append((inside, digests))

    stem, ids = f"{__version__} {verifies}".encode(), []
    for places in product(*(range(len(values)) for values in grid.axes.values())):
        parts = [digests[tuple([places[axis] for axis in inside])] for inside, digests in sections]
        ids.append(f"p{sha256(stem + b''.join(parts)).hexdigest()[:16]}")
    return ids


def _section_of(key: str) -> str:
    return key.partition(".")[0]


def _remembered(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A refusal is an answer too: the row that records it is stale once the file is mended."""

    @cache
    def answer(name: Any) -> Any:
        try:
            return plain(read(name))
        except (ScenarioError, OSError) as error:
            return str(error)

    return answer


class _Resolver:
    """Looks up what the names in a section stand for."""

    def __init__(self, folder: Path, verifies: bool):
        self._folder, self._verifies = folder, verifies
        self._file = _remembered(_file_digest)
        self._config = _remembered(_described)
        self._device = _remembered(lambda choice: find_device(json.loads(choice), ""))
        self._module = _remembered(self._module_digest)
        self._onnx = _remembered(self._onnx_digests)
        self._checkpoint = _remembered(self._checkpoint_digests)
        self._pretrained = _remembered(self._pretrained_digests)

    def digest(self, name: str, section: Any, values: dict[str, Any]) -> bytes:
        """Of a section with the values of a point set in it."""
        try:
            section = overridden({name: section}, values)[name]
            job = [name, section, self._named_by(name, section)]
        except ScenarioError as error:
            job = [name, section, values, str(error)]
        # Paths are taken from the scenario's folder, so that the folder can be moved.
        folder = json.dumps(f"{self._folder}{os.sep}").removesuffix('"')
        text = json.dumps(job, sort_keys=True, default=self._module)
        return sha256(text.replace(folder, '"').encode()).digest()

    def _module_digest(self, module: Any) -> str:
        from pipesim.model.tracing.fingerprint import fingerprint

        return fingerprint(module, with_values=self._verifies)

    def _named_by(self, name: str, section: Any) -> Any:
        match name:
            case "model":
                return self._named_by_model(validate(Model, section, self._folder))
            case "batch":
                data = validate(Batch, section or {}, self._folder).data
                return data and self._file(data)
            case "hardware":
                device = validate(Hardware, section or {}, self._folder).device or []
                choices = device if isinstance(device, list) else [device]
                return [self._device(json.dumps(choice)) for choice in choices]
            case "pipeline":
                schedule = validate(Pipeline, section or {}, self._folder).schedule
                if isinstance(schedule, str) and schedule not in SCHEDULES:
                    return self._file(Path(schedule))
        return None

    def _named_by_model(self, model: Model) -> list[Any]:
        named = self._files(each.file for each in (model.inputs or {}).values() if each.file)
        if model.onnx:
            named.append(self._onnx(model.onnx))
        if isinstance(model.huggingface, str):
            named.append(self._config(model.huggingface))
            if model.weights == "pretrained" and self._verifies:
                named.append(self._pretrained(model.huggingface))
        if model.weights not in (None, "random", "pretrained"):
            named.append(self._checkpoint(Path(str(model.weights))))
        return named

    def _files(self, paths: Iterable[Path]) -> list[Any]:
        return [self._file(path) for path in paths]

    def _checkpoint_digests(self, path: Path) -> Any:
        """An estimate needs only that the weights exist, and they may be very large."""
        return self._files(checkpoint_files(path)) if self._verifies else path.exists()

    def _pretrained_digests(self, source: str) -> Any:
        if Path(source).is_absolute():
            return self._files(hub.weight_files(source))
        return hub.config_file(source).parent.name  # the commit, which saves a download

    def _onnx_digests(self, path: Path) -> list[Any]:
        require_extra("onnx", "onnx", "`model.onnx`")
        from pipesim.model.importers.onnx.file import OnnxFile

        return self._files([path, *OnnxFile(path).external_files()])


def _described(source: str) -> Any:
    config = hub.read_config(source)
    return huggingface.read(source) if huggingface.has_family(config) else config


def _file_digest(path: Path) -> str | None:
    if not path.is_file():  # a pipe could be read only once, and /dev/zero never ends
        return None
    with path.open("rb") as file:
        return file_digest(file, sha256).hexdigest()
