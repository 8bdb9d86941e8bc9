"""Python imports this as it starts. It installs the hooks as soon as the program imports torch."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

_HERE = Path(__file__).parent
_PACKAGE = "_pipesim_hooks"


def _install_hooks() -> None:
    """By path, since the program's Python need not have pipesim, or may have another version."""
    package = sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
    package.__path__ = [str(_HERE.with_name("hooks"))]
    importlib.import_module(f"{_PACKAGE}.install").install()


class _AfterTorch:
    """A finder that leaves the search to the others, and adds a step to what they find."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _AfterTorch))
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_hook(module: ModuleType) -> None:
                load(module)
                _install_hooks()

            spec.loader.exec_module = load_and_hook  # type: ignore[method-assign]
        return spec


def _run_the_hidden_sitecustomize() -> None:
    """The user's own, or the distribution's, which this file has taken the place of."""
    sys.path[:] = [entry for entry in sys.path if Path(entry) != _HERE]
    own = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = own


if __name__ == "sitecustomize":
    if "PIPESIM_RECORDING" in os.environ:
        sys.meta_path.insert(0, _AfterTorch())
    _run_the_hidden_sitecustomize()
