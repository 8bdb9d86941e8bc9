"""What is known of each training framework and inference engine, in one module each.

A module's name is the value of `runtime.framework`, and its `FRAMEWORK` is an instance of
`base.Framework`. Other packages ask `job.framework`, and never test for a name.
"""

from collections.abc import Iterator, Mapping
from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipesim.frameworks.base import Framework

_SHARED_MODULES = (
    "architecture",
    "base",
    "exportable",
    "flags",
    "reading",
    "serving_engine",
    "settings",
)


class _Modules(Mapping[str, "Framework"]):
    """Each is imported when it is first asked for."""

    def __init__(self) -> None:
        self.imported: dict[str, Framework] = {}

    def __iter__(self) -> Iterator[str]:
        modules = (each.name for each in iter_modules(__path__))
        return (name.replace("_", "-") for name in modules if name not in _SHARED_MODULES)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> "Framework":
        if name not in self.imported:
            if name not in iter(self):
                raise KeyError(name)
            module = name.replace("-", "_")
            self.imported[name] = import_module(f"{__name__}.{module}").FRAMEWORK
        return self.imported[name]


FRAMEWORKS = _Modules()
