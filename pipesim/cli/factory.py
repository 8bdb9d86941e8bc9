"""`--module package.name:factory`: the one way in which a command imports a user's model."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from pipesim.errors import ScenarioError, require_extra


def import_module_from(name: str) -> Any:
    """The factory is a function or a class that takes no arguments, or the module itself."""
    require_extra("torch", "torch", "`--module`")
    import torch

    where, _, factory = name.rpartition(":")
    if not (where and factory):
        raise ScenarioError(f"--module {name!r} is not of the form package.name:factory.")
    folder = Path.cwd()
    if where.endswith(".py"):
        folder, where = Path(where).absolute().parent, Path(where).stem
    sys.path.insert(0, str(folder))
    try:
        # What it prints would spoil --json. The seed makes each run start from the same weights.
        with redirect_stdout(sys.stderr):
            torch.manual_seed(0)
            found = resolve_name(f"{where}:{factory}")
            module = (
                found() if callable(found) and not isinstance(found, torch.nn.Module) else found
            )
    except Exception as error:
        raise ScenarioError(f"--module {name} raises {type(error).__name__}: {error}") from error
    if not isinstance(module, torch.nn.Module):
        raise ScenarioError(f"--module {name} gives a {type(module).__name__}, not an nn.Module.")
    return module
