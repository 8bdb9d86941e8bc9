"""Simulate a pipelined model: is it right, how fast is it, does it fit?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipesim.errors import DeadlockError, ScenarioError
from pipesim.version import __version__

if TYPE_CHECKING:
    from pipesim.api import estimate, load, run, schema, verify
    from pipesim.calibration.api import calibrate
    from pipesim.exporting.api import export
    from pipesim.importing.api import import_job
    from pipesim.parity.real.api import check, compare
    from pipesim.recording.api import record
    from pipesim.scenario import Scenario
    from pipesim.search.api import plan, sweep
    from pipesim.starter import init

# Names are imported on first use, so that `pipesim --help` loads neither NumPy nor pydantic.
_HOMES = {
    "Scenario": "pipesim.scenario",
    "calibrate": "pipesim.calibration.api",
    "check": "pipesim.parity.real.api",
    "record": "pipesim.recording.api",
    "compare": "pipesim.parity.real.api",
    "estimate": "pipesim.api",
    "export": "pipesim.exporting.api",
    "import_job": "pipesim.importing.api",
    "init": "pipesim.starter",
    "plan": "pipesim.search.api",
    "sweep": "pipesim.search.api",
    "load": "pipesim.api",
    "run": "pipesim.api",
    "schema": "pipesim.api",
    "verify": "pipesim.api",
}

__all__ = [
    "DeadlockError",
    "Scenario",
    "ScenarioError",
    "__version__",
    "calibrate",
    "check",
    "compare",
    "estimate",
    "export",
    "import_job",
    "init",
    "load",
    "plan",
    "record",
    "run",
    "schema",
    "sweep",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name == "torch":
        return import_module("pipesim.torch")
    if name not in _HOMES:
        raise AttributeError(f"module 'pipesim' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
