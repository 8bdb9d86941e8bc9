"""Launch scripts, from the file to the scenario."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from gpu_traces import planted, write_traces
from hypothesis import given, settings
from hypothesis import strategies as st

import pipesim
from pipesim.cli import main

LLAMA = Path(__file__).parent / "jobs" / "llama.slurm"
GPT = (
    "--num-layers 8 --hidden-size 256 --num-attention-heads 4 --seq-length 64 --bf16 "
    "--max-position-embeddings 64 --vocab-size 1024 --micro-batch-size 2 --global-batch-size 96 "
    "--pipeline-model-parallel-size 2"
)
RUN = f"torchrun --nproc_per_node 8 pretrain_gpt.py {GPT}"
HEADER = "#SBATCH -N 3\n#SBATCH --ntasks-per-node=4 --gres=gpu:h100:4 # all of them\n"


@pytest.fixture
def imported(tmp_path):
    def of(script, others=None, **options):
        files = {"train.sh": script, **(others or {})}
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        return pipesim.import_job([tmp_path / name for name in files], **options)

    return of


def job(result):
    return pipesim.estimate(result.scenario).job


def test_the_command_writes_the_job_of_a_slurm_script(tmp_path):
    output = tmp_path / "job.yaml"
    shown = CliRunner().invoke(main, ["import", str(LLAMA), "-o", str(output), "--var", "TP=4"])
    assert "13,015,864,320 parameters" in shown.output
    found = pipesim.estimate(output).job
    assert (found.parallel.tensor, found.parallel.pipeline, found.replicas) == (4, 4, 2)
    assert (found.micro_batches, found.parallel.sequence, found.parallel.zero) == (64, True, 1)
    assert output.read_text().startswith("# Imported from llama.slurm.")


def test_the_command_writes_a_report(tmp_path):
    CliRunner().invoke(main, ["import", str(LLAMA), "--report", str(tmp_path / "job.html")])
    assert "Imported from llama.slurm." in (tmp_path / "job.html").read_text("utf-8")


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "  \n").encode(),
        lambda text: text.replace("TP=$", "# caf\xe9\nTP=$").encode("latin-1"),
    ],
)
def test_a_script_is_the_same_however_it_is_saved(tmp_path, saved):
    (tmp_path / "job").write_bytes(saved(LLAMA.read_text()))
    assert pipesim.import_job(tmp_path / "job").scenario == pipesim.import_job(LLAMA).scenario


@pytest.mark.parametrize(
    ("launcher", "devices"),
    [
        ("torchrun --standalone --nproc-per-node=4", 4),
        ("A=1 python -u -m torch.distributed.launch --nnodes 3:3 --nproc_per_node 2", 6),
        (HEADER + "srun -l python", 12),
        (HEADER + "srun -N2 numactl --membind=0 python", 8),
        (HEADER + "srun -n 6 python", 6),
        (HEADER + "srun torchrun --nnodes $SLURM_JOB_NUM_NODES --nproc_per_node gpu", 12),
        ("mpirun -np 16 -x NCCL_DEBUG python", 16),
        ("deepspeed --num_nodes=2 --num_gpus=8", 16),
        ("deepspeed --include a:0,1@b:2,3", 4),
        ("docker run --gpus all -v $(pwd):/w image torchrun --nproc_per_node 2", 2),
    ],
)
def test_the_launcher_gives_the_count_of_devices(imported, launcher, devices):
    assert job(imported(f"{launcher} pretrain_gpt.py {GPT}")).world_size == devices


@pytest.mark.parametrize(
    ("script", "others"),
    [
        (f'CMD="{RUN}"; echo $CMD; eval "$CMD" &', {}),
        (f"export CMD='{RUN}'; srun --mpi=pmix bash -lc 'RANK=$SLURM_PROCID $CMD'", {}),
        (f'for host in $(cat hosts); do ssh $host "cd w; {RUN}"; done', {}),
        (f'main() {{ [ $# -eq 1 ] || exit 1; {RUN} --load $1; }}\nmain "$@"', {}),
        (f"if [ -d old ]; then {RUN} --load old; else {RUN}; fi", {}),
        (RUN.replace("--bf16", "--bf16 $(cat more)"), {}),
        (f'torchrun --nproc_per_node 8 entry.py " {GPT}"', {}),
        ("chmod +x run.sh; apptainer exec image.sif ./run.sh", {"run.sh": RUN}),
        (f"until {RUN}; do sleep 60; done", {}),
        (f"sbatch <<EOF\n#!/bin/bash\n{RUN}\nEOF", {}),
        (f"cat > job.sh <<EOF\n{RUN}\nEOF\nbash job.sh", {}),
        (f"torchrun --nproc_per_node 8 $(which train) {GPT}", {}),
        (RUN.replace("--num-layers ", "--num_layers=") + " --data-path <your data> $MORE", {}),
        ('. "$(dirname "$0")/sizes.sh"; $CMD', {"sizes.sh": f'CMD="{RUN}"'}),
        (RUN.replace("8", "${N:-$1}"), {"outer.sh": "N=4; bash train.sh 8"}),
    ],
)
def test_whatever_wraps_the_command_changes_nothing(imported, script, others):
    assert imported(script, others).scenario == imported(RUN).scenario


def test_bare_arguments_need_only_the_count_of_devices(imported):
    bare = GPT.replace(" --", " \\\n--").replace("--bf16 \\", "--bf16\n# a remark")
    assert imported(bare, devices=8).scenario == imported(RUN).scenario


def test_a_variable_is_the_job_only_if_it_holds_every_flag(imported):
    script = f'ARGS="{GPT}"; . ./submit.sh'
    assert imported(script, devices=8).scenario == imported(RUN).scenario
    with pytest.raises(pipesim.ScenarioError, match=r"sources submit\.sh"):
        imported(f"MORE=--swiglu; {script}", devices=8)


def test_flags_after_a_commented_line_are_not_passed_as_in_bash(imported):
    result = imported(f"{RUN} \\\n # --fp16 \\\n --recompute-activations")
    assert result.scenario == imported(RUN).scenario
    assert "--recompute-activations and what follows it never reach" in result.warnings[0]


@pytest.mark.parametrize(
    ("script", "words", "remedy"),
    [
        (f"L=$(touch ran); {RUN} --num-layers $((L*2))", r"\$L.*--var L=", {"variables": {"L": 4}}),
        (f"{RUN} --num-layers $L --seed 1", r"\$L, which is not set", {"variables": {"L": 8}}),
        (f"L=$2; {RUN} --num-layers=$L", "--var 2=", {"variables": {2: 8}}),
        (f"{RUN} --global-batch-size $((N*12))", "--var N=", {"variables": {"N": 8}}),
        (f"L=4; [ -f big ] && L=8; {RUN} --num-layers $L", "--var L=", {"variables": {"L": 8}}),
        (RUN.replace("--vocab-size 1024", ""), "--vocab", {"vocab": 1024}),
        (f"deepspeed pretrain_gpt.py {GPT}", "--devices", {"devices": 8}),
        (RUN.replace("node 8", "node $N"), r"\$N.*--devices", {"devices": 8}),
        (
            "N=`nvidia-smi -L | wc -l`\n" + RUN.replace("node 8", "node $N"),
            r"\$N.*--devices",
            {"devices": 8},
        ),
    ],
)
def test_what_is_unknown_is_refused_with_the_option_that_supplies_it(
    imported, tmp_path, monkeypatch, script, words, remedy
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(pipesim.ScenarioError, match=words):
        imported(script)
    assert imported(script, **remedy).scenario == imported(RUN).scenario
    assert not (tmp_path / "ran").exists()


ZERO = '{"train_batch_size": 96, "zero_optimization": {"stage": %s}, "bf16": {"enabled": true},}'


@pytest.mark.parametrize(
    ("before", "others"),
    [
        ("", {"renamed.json": ZERO % 1}),
        (f"Z=1\ncat <<EOT > $(pwd)/ds.json\n{ZERO % '$Z'}\nEOT", {}),
        ('sed "s/STAGE/1/" template.json > ds.json', {"template.json": ZERO % "STAGE"}),
    ],
)
def test_deepspeeds_json_is_found(imported, before, others):
    found = job(imported(f"{before}\n{RUN} --deepspeed --deepspeed_config=./ds.json", others))
    assert (found.parallel.zero, found.runtime.framework) == (1, "deepspeed")


TITAN = '[model]\nname = "llama3"\nflavor = "8B"\n[training]\nseq_len = 1024\n'


@pytest.mark.parametrize(
    "launcher",
    [
        "torchrun --nproc_per_node 4 -m torchtitan.train --job.config_file c/8b.toml",
        "NGPU=4 CONFIG_FILE=8b.toml ./run_train.sh",
    ],
)
def test_torchtitans_overrides_replace_its_toml(imported, launcher):
    script = f"{launcher} --training.seq-len 512 --parallelism.tensor_parallel_degree=2"
    found = job(imported(script, {"8b.toml": TITAN}))
    assert (found.batch.seq, found.parallel.tensor, found.world_size) == (512, 2, 4)


def test_a_scripts_text_stays_in_the_comments(imported, tmp_path):
    result = imported(f"source $'a\\nname: b\x85name: c\u2028name: d\x1b'\n{RUN}")
    result.save(tmp_path / "job.yaml")
    assert "name: d" in (tmp_path / "job.yaml").read_text()
    assert pipesim.load(tmp_path / "job.yaml").name == "job"


def test_a_script_and_its_traces_give_predicted_beside_measured(tmp_path):
    write_traces(tmp_path, [planted("1f1b", [0.01, 0.02], 2, 12)])
    (tmp_path / "train.sh").write_text(RUN)
    files = [str(tmp_path), str(tmp_path / "train.sh")]
    stages = json.loads(CliRunner().invoke(main, ["import", *files, "--json"]).output)["stages"]
    predicted = pipesim.estimate(pipesim.import_job(files[1]).scenario).stages
    assert [each["predicted_forward_s"] for each in stages] == [s.forward_s for s in predicted]
    assert [each["measured_forward_s"] for each in stages] == pytest.approx([0.01, 0.02], rel=1e-3)


@pytest.mark.parametrize(
    "flag",
    [
        *(word for word in GPT.split() if word.startswith("--") and word != "--bf16"),
        "--tensor-model-parallel-size",
        "--context-parallel-size",
        "--ffn-hidden-size",
        "--num-experts",
        "--num-layers-per-virtual-pipeline-stage",
        "--pipeline-model-parallel-layout",
        "--recompute-granularity",
        "--group-query-attention --num-query-groups",
    ],
)
@pytest.mark.parametrize("before", ["", "X=$(probe)"])
def test_no_size_falls_back_on_its_default(imported, before, flag):
    with pytest.raises(pipesim.ScenarioError, match="--var X="):
        imported(f"{before}\n{RUN} {flag} $X --lr 1")


PIECES = [
    *"\"'`$(){}[]<>|&;#\\=\n *-!:%/0",
    "$((",
    "${",
    "<<E\n",
    "\nE\n",
    "fi",
    "--",
    "[[",
    "eval ",
]
EDITS = st.tuples(st.integers(0, 1000), st.integers(0, 4), st.sampled_from(PIECES))


@pytest.mark.slow
@settings(max_examples=400, deadline=None)
@given(st.lists(EDITS, min_size=1, max_size=6))
def test_any_script_gives_a_scenario_or_a_clear_error(tmp_path_factory, edits):
    text, path = LLAMA.read_text(), tmp_path_factory.getbasetemp() / "edited.sh"
    for at, removed, piece in edits:
        text = text[:at] + piece + text[at + removed :]
    path.write_text(text)
    try:
        assert pipesim.load(pipesim.import_job(path).scenario).trains
    except pipesim.ScenarioError as error:
        assert "edited.sh" in str(error)


def test_a_main_function_runs_unless_its_script_is_sourced(imported):
    guarded = 'main() { %s; }\nif [[ "${BASH_SOURCE[0]}" == "$0" ]]; then main; fi\n'
    library = {"library.sh": guarded % f"{RUN} --num-layers 2"}
    result = imported("source ./library.sh\n" + guarded % RUN, library)
    assert (result.scenario, result.warnings) == (imported(RUN).scenario, [])


def test_a_command_that_only_running_could_tell_is_refused_by_its_variable(imported):
    with pytest.raises(pipesim.ScenarioError, match=r"the command depends on \$CMD.*--var CMD="):
        imported('CMD=$(python make_command.py)\nsrun bash -c "$CMD"')


def test_a_job_in_mxfp8_gets_a_device_that_has_it(imported):
    result = imported(f"{RUN} --fp8-format e4m3 --fp8-recipe mxfp8")
    assert job(result).hardware.device == "b200"
    assert "taken to be b200" in result.notes[-1]


def test_a_job_with_the_in_place_loss_exports_with_the_native_fusion(imported):
    result = imported(f"{RUN} --cross-entropy-loss-fusion --cross-entropy-fusion-impl te")
    assert job(result).runtime.cross_entropy == "fused"
    export = pipesim.export(result.scenario, "megatron")
    assert "--cross-entropy-loss-fusion" in export.settings["arguments"]
    assert "--cross-entropy-fusion-impl" not in export.settings["arguments"]
    assert export.scenario.runtime.cross_entropy == "unfused"
