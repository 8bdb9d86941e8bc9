"""What every result has in common. JSON keys are the attribute names."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np
from pydantic import BaseModel

from pipesim.arguments import type_checked
from pipesim.version import __version__

if TYPE_CHECKING:
    from pipesim.report.figures import Picture
    from pipesim.scenario.fields import Section

PYTHON_ONLY = {"python_only": True}
"""Field metadata for arrays and other things that JSON leaves out."""


@dataclass(kw_only=True)
class Result:
    """Whatever shows a result is imported only when it is asked for, since that takes time."""

    pipesim_version: str = __version__
    warnings: list[str] = field(default_factory=list)

    derived: ClassVar[tuple[str, ...]] = ()
    """Properties that JSON includes. They are worked out only when asked for."""

    def __init_subclass__(cls) -> None:
        # `dataclass` writes a repr of every field, unless the class itself has one.
        cls.__repr__ = Result.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        from pipesim.report.brief import as_repr

        return as_repr(self)

    def __str__(self) -> str:
        from pipesim.report.brief import as_str

        return as_str(self)

    def to_dict(self) -> dict[str, Any]:
        record: dict[str, Any] = plain(self)
        return record

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False)

    @type_checked
    def records(self, table: str | None = None) -> list[dict[str, Any]]:
        """One of the result's tables as flat rows, for `pandas.DataFrame`. `summary` is one row."""
        from pipesim.report.records import records

        return records(self, table)

    @type_checked
    def figure(self, kind: str | None = None, **options: Any) -> "Picture":
        """A Matplotlib figure. A step has a `timeline`, which takes `micro_batch`, `critical_path`
        and `until_s`, and `memory`, which takes `device`."""
        from pipesim.report.figures import figure

        return figure(self, kind, **options)

    @type_checked
    def save_figure(self, path: str | Path, kind: str | None = None, **options: Any) -> None:
        """As PNG, SVG or PDF, by the path's ending."""
        self.figure(kind, **options).save(path)

    @type_checked
    def save_report(self, path: str | Path, beside: "Sequence[Result]" = ()) -> None:
        """One HTML file that works offline, with other results side by side if any are given."""
        from pipesim.report.html.page import save_report

        save_report([self, *beside], path)

    @type_checked
    def save_trace(self, path: str | Path, beside: "Sequence[Result]" = ()) -> None:
        """The step as Chrome trace events, for Perfetto."""
        from pipesim.report.trace import save_trace

        save_trace([self, *beside], path)

    def _repr_html_(self) -> str:
        from pipesim.report.html.page import cell_html

        return cell_html(self)

    def _ipython_display_(self) -> None:
        from pipesim.report.html.page import display

        display(self)


def plain(value: Any) -> Any:
    """The value in JSON's types. A number that is not finite becomes null."""
    if is_dataclass(value):
        names = [each.name for each in fields(value) if not each.metadata.get("python_only")]
        names += getattr(value, "derived", ())
        return {name: plain(getattr(value, name)) for name in names}
    if isinstance(value, BaseModel):  # a scenario, or one of its sections
        return cast("Section", value).shown()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value
