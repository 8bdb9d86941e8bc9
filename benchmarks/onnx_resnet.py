"""One pass of an ONNX model through four simulated devices, against onnxruntime, on one thread.

    python benchmarks/onnx_resnet.py [MODEL.onnx]

Without a file it exports ResNet-18, which needs torch and the Hugging Face hub.
"""

import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import onnxruntime
from threadpoolctl import threadpool_limits

import pipesim
from pipesim.numerics.arithmetic import Arithmetic
from pipesim.numerics.data import Feed, initial_weights
from pipesim.numerics.hooks import Hooks
from pipesim.numerics.pipelined import PipelinedRun

FP32 = np.dtype(np.float32)
REPEATS = 10


def compare(path: Path, samples: int) -> None:
    scenario = {
        "model": {"onnx": str(path)},
        "batch": {"micro_batch_size": samples, "batches_per_step": 1},
        "hardware": {"device": "h100-sxm"},
        "parallel": {"pipeline": 4},
    }
    setup = pipesim.estimate(pipesim.load(scenario)).setup
    batch = Feed(setup.job, setup.graph, FP32).batch(0)
    run = PipelinedRun(setup, initial_weights(setup.graph, 0, FP32), Arithmetic(FP32, None))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    ours_s, theirs_s = (
        min(timeit.repeat(one_pass, number=1, repeat=REPEATS))
        for one_pass in (lambda: run.step(0, batch, Hooks()), lambda: session.run(None, batch))
    )
    print(
        f"batch {samples}: pipesim {1e3 * ours_s:.0f} ms, onnxruntime {1e3 * theirs_s:.0f} ms, "
        f"ratio {ours_s / theirs_s:.2f} (goal: at most 4)"
    )


def resnet18(folder: Path) -> Path:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from torch_exports import export_resnet18

    return export_resnet18(folder / "resnet18.onnx")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        model = Path(sys.argv[1]) if sys.argv[1:] else resnet18(Path(folder))
        for size in (1, 8):
            compare(model, size)
