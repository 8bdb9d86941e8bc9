"""The `pytorch` preset and `compare`, against real torch.distributed.pipelining."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pipesim
from pipesim.ops.tensors import dense
from pipesim.parity.simulated.side_by_side import SideBySide
from pipesim.progress import silent
from pipesim.search.prepare import prepare

pytestmark = pytest.mark.torch

VOCAB, WIDTH, SEQ, MICRO_BATCHES = 64, 16, 4, 4
ENDS, THREE = {"reduce_over": [0, 3]}, {"three_holders": True, "reduce_over": [0, 1, 3]}
ON_FOUR_RANKS = {
    "right": (ENDS, None),
    "right with three holders": (THREE, None),
    "right and clipped": (ENDS | {"clip": "global"}, None),
    "not reduced": ({}, "tie-gradient-not-reduced"),
    "holder left out": (THREE | ENDS, "tie-gradient-not-reduced"),
    "reduced in pairs": ({"three_holders": True, "in_pairs": [1, 3]}, "tie-gradient-not-reduced"),
    "averaged": (ENDS | {"average": True}, "tie-gradient-averaged"),
    "averaged over three": (THREE | {"average": True}, "tie-gradient-averaged"),
    "own start": (ENDS | {"own_start": True}, "tie-init-differs"),
    "not scaled": (ENDS | {"scale_grads": False}, "loss-not-scaled"),
    "scaled in each stage": (ENDS | {"divide_each_stage": True}, "loss-scaled-per-stage"),
    "scaled in each stage and clipped": (
        ENDS | {"divide_each_stage": True, "clip": "global"},
        "loss-scaled-per-stage",
    ),
    "clipped by stage": (ENDS | {"clip": "per-stage"}, "clip-norm-per-stage"),
    "twice in the norm": (ENDS | {"clip": "per-copy"}, "tie-counted-twice-in-norm"),
}
FORMATS = ["float32", "bfloat16"]


def run_pytorch(folder, ranks, cases):
    generator = np.random.default_rng(0)
    shapes = {"table": (VOCAB, WIDTH)}
    for name in ("fc0", "fc1"):
        shapes |= {f"{name}.weight": (WIDTH, WIDTH), f"{name}.bias": (WIDTH,)}
    weights = {name: generator.normal(0, 0.3, shape) for name, shape in shapes.items()}
    save_file(weights, folder / "weights.safetensors")
    rows = generator.integers(VOCAB, size=(2, 2 * MICRO_BATCHES, SEQ))
    np.savez(folder / "data.npz", tokens=rows[0], target=rows[1])
    cases = [case | {"micro_batches": MICRO_BATCHES} for case in cases]
    (folder / "cases.json").write_text(json.dumps(cases))
    script = Path(__file__).with_name("real_pytorch.py")
    subprocess.run([sys.executable, script, folder, str(ranks)], check=True, timeout=300)
    return folder


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    cases = [
        {"name": f"{schedule} {dtype}", "schedule": schedule, "dtype": dtype}
        for schedule in ("1f1b", "zb-v")
        for dtype in ("float64", "bfloat16")
    ]
    cases += [case | {"name": f"{case['name']} twice", "rounds": 2} for case in cases[::2]]
    return run_pytorch(tmp_path_factory.mktemp("two"), 2, cases)


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory):
    cases = [
        {"name": f"{name} {dtype}", "dtype": dtype} | settings
        for name, (settings, _) in ON_FOUR_RANKS.items()
        for dtype in FORMATS
    ]
    return run_pytorch(tmp_path_factory.mktemp("four"), 4, cases)


@pytest.mark.parametrize(
    ("schedule", "split", "rounds", "cause"),
    [
        ("1f1b", [3, 3], 1, "tie-gradient-not-reduced"),
        ("zb-v", [1, 2, 2, 1], 1, "tie-gradient-scaled-twice"),
        ("1f1b", [3, 3], 2, "samples-reweighted"),
        ("zb-v", [1, 2, 2, 1], 2, "samples-reweighted"),
    ],
)
def test_the_simulated_wrong_gradients_are_pytorchs(two_ranks, schedule, split, rounds, cause):
    layers = [
        {"name": "embed", "op": "embedding", "weight": "table", "vocab": VOCAB, "width": WIDTH}
    ]
    for name in ("fc0", "fc1"):
        layers += [
            {"name": name, "op": "linear", "width": WIDTH},
            {"name": f"{name}.act", "op": "silu"},
        ]
    layers.append({"name": "head", "op": "linear", "weight": "table", "bias": False})
    scenario = {
        "model": {
            "inputs": {"tokens": {"shape": [SEQ], "dtype": "int"}},
            "layers": layers,
            "weights": str(two_ranks / "weights.safetensors"),
            "dtype": "fp64",
        },
        "batch": {
            "micro_batch_size": 2,
            "batches_per_step": MICRO_BATCHES // rounds,
            "rounds": rounds,
            "data": two_ranks / "data.npz",
        },
        "hardware": {"device": "h100-sxm"},
        "pipeline": {"schedule": schedule, "split": split},
        "training": {"optimizer": "sgd", "steps": 1},
        "runtime": {"framework": "pytorch"},
    }
    runs = SideBySide(prepare(pipesim.load(scenario)), np.dtype(np.float64))
    runs.go(silent)
    assert runs.finding.diagnosis.cause == cause
    assert runs.finding.divergence.relative_error > 0.1
    for rank in runs.run.ranks:
        case = f"{schedule} float64" + " twice" * (rounds > 1)
        real = load_file(two_ranks / case / f"rank{rank.number}.safetensors")
        for key in (key for key in real if key.startswith("grad/")):
            (simulated,) = rank.reduced(key.removeprefix("grad/") if "fc" in key else "table")
            np.testing.assert_allclose(dense(simulated), real[key], rtol=1e-9, atol=1e-14)


def compare(folder, **options):
    return pipesim.compare(
        sorted(folder.glob("rank*")), folder / "reference.safetensors", **options
    )


@pytest.mark.parametrize("micro_batches", [MICRO_BATCHES, None])
@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("name", ON_FOUR_RANKS)
def test_compare_names_each_cause(four_ranks, name, dtype, micro_batches):
    result = compare(four_ranks / f"{name} {dtype}", micro_batches=micro_batches)
    cause = ON_FOUR_RANKS[name][1]
    assert (result.verdict, result.cause) == ("fail" if cause else "pass", cause), result.evidence


def test_compare_sees_the_second_division_in_bf16(two_ranks):
    assert compare(two_ranks / "zb-v bfloat16").cause == "tie-gradient-scaled-twice"
