"""`compare` on files with thousands of weights."""

import subprocess
import sys
import tracemalloc

import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

import pipesim
from pipesim.parity.real.by_value import bf16_codes


def ranks(folder, count):
    """Two of them, with one tie."""
    values = np.random.default_rng(0).standard_normal((2, count, 16, 16), np.float32)
    values[1, -1] = values[0, 0]
    for rank, own in enumerate(values):
        tensors = {f"w{rank}_{index}": value for index, value in enumerate(own)}
        save_file(tensors, folder / f"rank{rank}.safetensors")
    return sorted(folder.iterdir())


def test_with_no_reference_no_table_of_all_pairs_is_held(tmp_path):
    files = ranks(tmp_path, 1500)
    compare = pipesim.compare
    tracemalloc.start()
    assert compare(files).ties == [["w0_0", "w1_1499"]]
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 3000**2 * 4


def test_bf16_codes_round_as_the_format_does():
    upper = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    values = (upper | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view(np.float32)
    values = values[~np.isnan(values)]
    assert np.array_equal(bf16_codes(values), values.astype(bfloat16).view(np.uint16))


def test_neither_fp32_files_nor_a_simulated_bf16_run_wait_for_ml_dtypes(tmp_path):
    run, reference = map(str, ranks(tmp_path, 1))
    program = (
        f"import sys, pipesim; pipesim.compare({run!r}, {reference!r});"
        "assert pipesim.verify(pipesim.load('weight_sharing', {'model.dtype': 'bf16'})).drift;"
        "print(*sys.modules)"
    )
    assert b"ml_dtypes" not in subprocess.check_output([sys.executable, "-c", program])
