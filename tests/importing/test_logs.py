"""Logs and configs, from the file to the scenario."""

import gzip
import json

import pytest

import pipesim
from pipesim.importing.logs import read_runs

ARGUMENTS = {
    "adam_beta1": 0.9,
    "bf16": True,
    "global_batch_size": 32,
    "hidden_size": 256,
    "max_position_embeddings": 64,
    "micro_batch_size": 2,
    "num_attention_heads": 4,
    "num_layers": 8,
    "num_query_groups": 1,
    "group_query_attention": False,
    "padded_vocab_size": None,
    "pipeline_model_parallel_size": 2,
    "seq_length": 64,
    "vocab_size": None,
    "world_size": 4,
}
TITAN = {
    "model": {"name": "llama3", "flavor": "8B", "converters": []},
    "optimizer": {"betas": [0.9, 0.95]},
    "training": {"seq_len": 1024, "local_batch_size": 4},
    "parallelism": {"pipeline_parallel_degree": 4},
}


def start(**changes):
    dump = [f"  {name} {'.' * (48 - len(name))} {to}" for name, to in (ARGUMENTS | changes).items()]
    return [
        f"{' arguments ':-^59}",
        *dump,
        f"{' end of arguments ':-^59}",
        " > padded vocab (size: 1000) with 24 dummy tokens (new size: 1024)",
        "[config.py:998:print]   world_size ................... 2",
    ]


def steps(*times_ms, size=32):
    line = " iteration {}/ 99 | elapsed time per iteration (ms): {} | global batch size: {:5} |"
    return [line.format(index, time_ms, size) for index, time_ms in enumerate(times_ms)]


def memory(rank, megabytes):
    return f"[Rank {rank}] (after 1 iterations) memory (MB) | allocated: 9.5 | max allocated: {megabytes} | max reserved: 900.0"  # fmt: skip  # noqa: E501


WHOLE = [*start(), *steps(9000, 800), memory(0, 64.5), memory(2, 32), *steps(210, 200, 900)]


@pytest.fixture
def imported(tmp_path):
    def of(*files, **options):
        paths = [tmp_path / f"file{index}" for index in range(len(files))]
        for path, lines in zip(paths, files, strict=True):
            path.write_text("\n".join(lines))
        return pipesim.import_job(paths, **options)

    return of


def test_a_log_gives_the_job_and_what_was_measured(imported):
    scenario = imported(WHOLE).scenario
    assert scenario["measured"] == {"step_time_s": 0.21, "peak_memory_bytes": 64.5 * 2**20}
    estimate = pipesim.estimate(scenario)
    sizes = estimate.setup.graph.transformer
    assert (estimate.job.replicas, sizes.vocab, sizes.kv_heads) == (2, 1000, 4)


@pytest.mark.parametrize(
    "line",
    [
        " 0: {}",
        "[default0]:{}\r",
        "2027-01-02T03:04:05.678Z node-1: {}",
        "\x1b[36m(pid=7)\x1b[0m {}\x1b[0m",
    ],
)
def test_what_stands_before_each_line_changes_nothing(imported, line):
    assert imported(map(line.format, WHOLE)).scenario == imported(WHOLE).scenario


def test_a_log_may_lack_its_heading_or_start_with_its_script(imported):
    expected = imported(WHOLE).scenario
    assert imported(WHOLE[1:]).scenario == expected
    assert imported(["#!/bin/bash", "srun train", *WHOLE]).scenario == expected


def test_a_log_may_be_gzipped_or_in_a_file_for_each_node(imported, tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress("\n".join(WHOLE).encode()))
    expected = imported(WHOLE).scenario
    assert pipesim.import_job(tmp_path / "log.gz").scenario == expected
    last_node = [memory(2, 32), *steps(9000, 800, 210, 200, 900)]
    assert imported(last_node, [*start(), memory(0, 64.5)]).scenario == expected


def test_of_several_runs_the_last_that_trained_counts(imported):
    lines = [*start(num_layers=2), *steps(1, 1, 1), *WHOLE, *start(num_layers=16), "OOM"]
    assert imported(lines).scenario == imported(WHOLE).scenario


def test_only_steps_of_this_job_are_measured(imported):
    ramped = imported([*start(), *steps(9, 9, 50, 50, 50, size=8), *steps(200)])
    assert ramped.scenario["measured"] == {"step_time_s": 0.2}
    assert "measured" not in imported([*start(), *steps(9000, 800)]).scenario
    assert "measured" not in imported(WHOLE, devices=8).scenario


def test_a_log_counts_before_its_script(imported):
    flags = [f"--{name} {to}" for name, to in ARGUMENTS.items() if to and to is not True]
    script = f"torchrun --nnodes 2 --nproc_per_node 2 pretrain_gpt.py {' '.join(flags)} --bf16"
    both = imported([f"{script} --num-layers 16"], WHOLE)
    assert both.scenario["model"] == imported(WHOLE).scenario["model"]
    assert both.scenario["hardware"]["devices_per_node"] == 2
    assert "differ in model.transformer.layers" in both.warnings[0]
    timed = imported([script], steps(9, 9, 300), vocab=1000)
    assert timed.scenario["measured"] == {"step_time_s": 0.3}


def test_torchtitans_toml_printed_config_and_log_agree(imported):
    toml = [
        f"[{table}]\n" + "\n".join(f"{key} = {json.dumps(to)}" for key, to in keys.items())
        for table, keys in TITAN.items()
    ]
    expected = imported(toml, devices=8).scenario
    assert expected["pipeline"]["split"] == [8, 9, 8, 7]
    printed = json.dumps(TITAN, indent=2)
    assert imported([printed], devices=8).scenario == expected
    log = f"[titan] - root - INFO - Running with configs: {printed}".splitlines()
    log += [
        "Building device mesh with parallelism: pp=4, dp_replicate=1, dp_shard=2, cp=1, tp=1, ep=1"
    ]
    log += [
        f"step: {n:2}  loss: 9.1  tps: {tps}  mfu: 9%" for n, tps in enumerate((9, 99, "2,048"))
    ]
    mixed = [f"[rank{rank}]:{line}" for line in log for rank in (0, 7)]
    assert imported(mixed).scenario == expected | {"measured": {"step_time_s": 0.5}}


def test_a_log_that_ends_inside_a_line_gives_its_figure_whole_or_not_at_all(tmp_path):
    mesh = "Building device mesh with parallelism: pp=4, dp_replicate=1, dp_shard=12, cp=1, tp=16,"
    for line, figure, whole in (
        (mesh, "devices", 768),
        ("step:  3  loss: 9.1  tps: 2,048  mfu: 9%", "tokens_per_s", {"3": 2048}),
        ("elapsed time per iteration (s): 31.25 |", "steps", [(31.25, None)]),
        ("| max allocated: 1024.0 |", "peak_memory_bytes", 2**30),
    ):
        found = []
        for end in range(len(line) + 1):
            (tmp_path / "a.log").write_text(f'Running with configs: {{"a": 1}}\n{line[:end]}')
            found.append(getattr(read_runs(tmp_path / "a.log")[-1], figure))
        assert found[-1] == whole
        assert all(each == whole for each in found if each)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.toml", "[model\n", "not valid TOML"),
        ("a.toml", '[model]\nname = "llama3"\nflavor = "8B"', "--devices"),
        ("a.toml", "", "names no model"),
        ("a.json", '{"train_batch_size": 8}', "launch script"),
        ("a.yml", '{"pipe-parallel-size": 1 "a": 2}', "GPT-NeoX"),
        ("a.py", "def llama3_70b(): ...", "--print-config"),
        ("a.log", "\n".join(steps(1, 2)), "no settings"),
        ("a.log", "Running with configs: {\n", "cut short"),
        ("a.sh", "if true; then\n", "cannot be read as bash"),
        ("a.sh", "python pretrain_bert.py --num-layers 2", "GPT-style"),
        ("a.sh", "f() { f; }; f", "too deeply"),
    ],
)
def test_a_file_that_gives_no_job_is_refused(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(pipesim.ScenarioError, match=words):
        pipesim.import_job(tmp_path / name)


def test_a_schedule_of_batch_sizes_replaces_the_one_that_megatron_fills_in(imported):
    lines = start(global_batch_size=4, step_batch_size_schedule="0:8 1B:32")
    scenario = imported([*lines, *steps(9, 9, 50, size=8), *steps(200)]).scenario
    assert scenario["batch"]["batches_per_step"] == 8
    assert scenario["measured"] == {"step_time_s": 0.2}
