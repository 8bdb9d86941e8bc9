"""Refits the sparse kernels' constants: `python -m pipesim.calibration.sparse_fit`, in a clone."""

from pipesim.calibration.clone import run_tool

if __name__ == "__main__":
    run_tool("sparse_fit")
