"""Refits the presets' constants: `python -m pipesim.calibration.bundled`, in a clone."""

from pipesim.calibration.clone import run_tool

if __name__ == "__main__":
    run_tool("bundled")
