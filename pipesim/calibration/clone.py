"""Running the fitting code, which is beside its measurements in a clone, and not in the wheel."""

import runpy
import sys
from pathlib import Path


def run_tool(name: str) -> None:
    root = Path(__file__).parents[2]
    if not (root / "tools" / "fitting").is_dir():
        sys.exit("This refits pipesim's own constants, so run it in a clone of pipesim.")
    sys.path.insert(0, str(root))
    runpy.run_module(f"tools.fitting.{name}", run_name="__main__")
