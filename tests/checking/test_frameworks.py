"""`record` and `compare` on programs that use real frameworks, right and wrong."""

import os
import sys
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest

import pipesim

PROGRAMS = Path(__file__).with_name("programs")
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
    "DS_ACCELERATOR": "cpu",
    "OMP_NUM_THREADS": "1",
}
PASS, INCONCLUSIVE = ("pass", None), ("inconclusive", None)

IN_TORCH = [
    ("busy", "single", PASS, ""),
    ("accumulated autocast", "single", PASS, ""),
    ("accumulated autocast large-logits", "single large-logits", INCONCLUSIVE, "coarsely"),
    ("accumulated other-seed", "single", INCONCLUSIVE, "one checkpoint"),
    ("accumulated padded clip", "single padded clip", "mean-of-means", "2.72, 1.166, 0.74"),
    ("accumulated resumed", "single", "optimizer-state-differs", "step count is 1 for 3"),
    ("accumulated fast", "single", "unknown", "lr is 0.002 for 0.001"),
    ("accumulated one-row", "single", "unknown", "blocks.0.up.weight"),
    ("accumulated clip", "single clip", PASS, ""),
    ("accumulated undivided clip", "single clip", "loss-not-scaled", "before clipping"),
    ("accumulated no-targets", "single no-targets", "mean-of-means", "25% of the backward"),
    ("accumulated uncleared", "single", "unknown", "zero_grad"),
    ("accumulated left-out", "single", "unknown", "off by 1. No optimizer of the run holds"),
    ("data_parallel left-out", "single", "unknown", "No optimizer on that device"),
    ("data_parallel same-data", "single", "unknown samples-reweighted", "given the same samples"),
    ("adversarial", "alone_adversarial", PASS, ""),
    ("adversarial gain", "alone_adversarial gain", INCONCLUSIVE, "were not compared"),
    ("adversarial stops", "alone_adversarial", INCONCLUSIVE, "Rank 1 has 1 step,"),
    (
        "adversarial maker-first own-gain",
        "alone_adversarial maker-first gain",
        "replica-gradient-not-reduced",
        "",
    ),
    ("batch_normed recomputed", "batch_normed", INCONCLUSIVE, "running statistics"),
    ("spawned", "single", PASS, ""),
    ("frozen_stage", "frozen", PASS, ""),
    ("data_parallel", "single", PASS, ""),
    ("data_parallel no-sync", "single", "replica-gradient-not-reduced", ""),
    ("fully_sharded four clip", "single clip", PASS, ""),
    ("fully_sharded bf16", "single", PASS, ""),
    ("fully_sharded local-clip", "single clip", "clip-norm-per-stage", ""),
    ("fully_sharded unaveraged", "single", "gradient-scaled", "2 times"),
    ("tensor_parallel", "single", PASS, ""),
    ("tensor_parallel plain-norm", "single", "replica-gradient-not-reduced", "norm2"),
    ("traced_pipeline", "single", PASS, ""),
    ("pipelined_inference", "infer", PASS, ""),
    ("pipelined_inference rounded", "infer", "unknown", "64 of 64 rows"),
    ("pipelined_inference no-norm", "infer", "unknown", "norm.weight, norm.bias, but never calls"),
    ("pipelined_inference swapped", "infer", "weights-misplaced", "blocks.1"),
    ("pipelined_inference unloaded", "infer", "tie-init-differs", "never loaded"),
    ("vocabulary_parallel_inference", "infer", PASS, ""),
    ("vocabulary_parallel_inference scaled", "infer", "unknown", "rows"),
]
IN_DEEPSPEED = [
    # Nothing is planted here: in fp32 under ZeRO 0, DeepSpeed clips by its first stage's norm.
    ("2", "0", "clip-norm-per-stage", "model_parallel = True"),
    ("4 zero", "0", PASS, ""),
    ("4 bf16", "0", PASS, ""),
    ("4 zero bf16", "0", PASS, ""),
    ("3 zero-3", "0", PASS, ""),
    ("3 zero-3 scaled", "0", "gradient-scaled", "5 times"),
    ("4 zero same-data", "0", "unknown samples-reweighted", ""),
]
IN_MEGATRON = [
    ("2,2,1", "1,1,1", PASS, ""),
    ("1,2,2", "1,1,1", PASS, ""),
    ("2,1,2 bf16", "1,1,1", PASS, ""),
    ("2,2,1 unfinalized", "1,1,1", "tie-gradient-not-reduced", "finalize_model_grads_func"),
    ("1,2,2 padded", "1,1,1 padded", "mean-of-means", "calculate_per_token_loss"),
]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    @cache
    def record(program, arguments):
        folder = tmp_path_factory.mktemp("recording")
        command = [sys.executable, PROGRAMS / program, *arguments.split()]
        with patch.dict(os.environ, ENVIRONMENT, TMPDIR=str(tmp_path_factory.mktemp("store"))):
            pipesim.record(command, folder)
        return folder

    return record


def cases(program, table, mark):
    return [
        pytest.param(program, *row, marks=mark, id=f"{program[3:-3]} {row[0]}") for row in table
    ]


@pytest.mark.parametrize(
    ("program", "run", "reference", "outcome", "words"),
    [
        *cases("in_torch.py", IN_TORCH, pytest.mark.torch),
        *cases("in_deepspeed.py", IN_DEEPSPEED, pytest.mark.frameworks),
        *cases("in_megatron.py", IN_MEGATRON, pytest.mark.frameworks),
    ],
)
def test_verdict_and_cause(recorded, program, run, reference, outcome, words):
    result = pipesim.compare(recorded(program, run), recorded(program, reference))
    said = f"{result.message} {result.evidence} {result.fix}"
    accepted = (
        [("fail", cause) for cause in outcome.split()] if isinstance(outcome, str) else [outcome]
    )
    assert (result.verdict, result.cause) in accepted, said
    assert words in said


@pytest.mark.torch
def test_a_recording_with_a_rank_missing_is_no_pass(recorded):
    files = sorted(recorded("in_torch.py", "data_parallel").glob("rank0.*"))
    result = pipesim.compare(files, recorded("in_torch.py", "single"))
    assert (result.verdict, "rank 1" in result.message) == ("inconclusive", True)


@pytest.mark.torch
def test_replicas_are_not_ties(recorded):
    result = pipesim.compare(
        *(recorded("in_torch.py", each) for each in ("data_parallel", "single"))
    )
    assert result.ties == [["embed.weight", "head.weight"]]
