"""Whatever a job's files hold, the answer is a scenario that saves whole, or a ScenarioError."""

import json
import re
import tomllib
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
from fuzz_kit import joined, quick, result_or_refusal
from gpu_traces import planted, write_traces
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pipesim
from pipesim.frameworks.settings import JobSettings, flattened
from pipesim.scenario.document import Document

JOBS = Path(__file__).with_name("jobs")
LAUNCH = (JOBS / "deepspeed.sh").read_text().partition("--deepspeed")[0].rstrip(" \\\n")
EXPERTS = (
    " --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear"
    " --num-experts 8 --multi-latent-attention --qk-layernorm --recompute-granularity full --bf16"
)
EXTREMES = [True, None, 0, -1, 1, 3, 0.5, 2**31, 10**400, float("inf"), float("nan"), "x", ""]
VALUES = st.recursive(st.sampled_from(EXTREMES), lambda each: st.lists(each, max_size=2))


@pytest.fixture(params=[5, pytest.param(100, marks=pytest.mark.slow)])
def fuzz(request, tmp_path):
    """Imports each text that a strategy gives, under that name and beside the other files."""

    def run(name, texts, *others, devices=8):
        @settings(quick, max_examples=request.param)
        @given(texts)
        @example("")
        def imports(text):
            (tmp_path / name).write_text(text, encoding="utf-8", errors="replace")
            (tmp_path / "job.yaml").unlink(missing_ok=True)
            with result_or_refusal():
                result = pipesim.import_job([tmp_path / name, *others], devices=devices)
                result.save(tmp_path / "job.yaml")
            if (tmp_path / "job.yaml").exists():
                assert Document.read(tmp_path / "job.yaml").parse() == result.scenario

        imports()

    return run


@cache
def names_read(*files):
    """The settings that importing these files asks for, whether they have them or not."""
    spy = {"autospec": True, "side_effect": JobSettings.__getitem__}
    with patch.object(JobSettings, "__getitem__", **spy) as asked:
        pipesim.import_job(files, devices=8)
    return sorted({call.args[1] for call in asked.call_args_list})


def changes(names):
    return st.dictionaries(st.sampled_from(names), VALUES, min_size=1, max_size=2)


def test_shell(fuzz):
    words = joined(
        *("a", "$a", "${a[@]}", "${a:-", "${a//", "${a:", "${#", "${!", "}", "{1..3}", "{,}", "$1"),
        *("$((", "))", "**", "/0", "99999999999999999999", "$(x)", "'", '"', "*", "=", "-n", "²"),
    )
    forms = [
        *("a=@", "a+=(@ @)", "a[@]=@", "declare -A @", "export @", "let @", "shift @", "eval @"),
        *("[[ @ =~ @ ]] && a=@", "[ @ -lt @ ] || exit @", "case @ in @) a=@;; esac", "source @"),
        *("for a in @; do break @; done", "while (( @ )); do a=@; done", "f() { return @; }; f @"),
        *("read @ <<< @", "printf @ @", "cat > @ <<E\n@\nE", "sed @ @", "bash -c @", "set -- @"),
        *("#SBATCH -N @", "#SBATCH --gres=gpu:@", "IFS=@", "srun -n @ torchrun --nnodes @ \\"),
    ]

    def filled(form):
        slots = st.tuples(*[words] * form.count("@"))
        return slots.map(lambda fills: form.replace("@", "%s") % fills)

    lines = st.lists(st.sampled_from(forms).flatmap(filled), min_size=1, max_size=4)
    fuzz("train.sh", lines.map(lambda each: "\n".join([*each, f"{LAUNCH} $a"])), devices=None)


@pytest.mark.parametrize("model", ["", EXPERTS], ids=["dense", "experts"])
def test_megatrons_flags(fuzz, tmp_path, model):
    (tmp_path / "whole.sh").write_text(LAUNCH + model)

    def script(flags):
        words = (f" --{name}" + f" '{to}'" * (to is not True) for name, to in flags.items())
        return LAUNCH + model + "".join(words)

    fuzz("train.sh", changes(names_read(tmp_path / "whole.sh")).map(script))


@pytest.mark.parametrize(
    ("flag", "pieces"),
    [
        ("pipeline-model-parallel-layout", ["Et*4|", "t*4L", *"EtmL|()*,0", "*999999999"]),
        ("moe-layer-freq", ["[0]*4", "+[1]*4", *"[]()*+,-01", "**", "*999999999"]),
    ],
)
def test_layouts_and_patterns(fuzz, flag, pieces):
    fuzz("train.sh", joined(*pieces).map(lambda text: f"{LAUNCH}{EXPERTS} --{flag} '{text}'"))


def test_deepspeeds_keys(fuzz):
    script, path = JOBS / "deepspeed.sh", JOBS / "ds_config.json"
    config = flattened(json.loads(path.read_text()))
    names = [name for name in names_read(script, path) if "-" not in name]
    fuzz(path.name, changes(names).map(lambda each: json.dumps(config | each)), script)


def test_torchtitans_toml_keys(fuzz):
    config = flattened(tomllib.loads((path := JOBS / "llama3.toml").read_text()))

    def toml(keys):
        text = "".join(f"{name} = {json.dumps(to)}\n" for name, to in (config | keys).items())
        return text.replace("Infinity", "inf").replace("NaN", "nan").replace("null", "1979-05-27")

    fuzz(path.name, changes(names_read(path)).map(toml))


def test_torchtitans_printed_keys(fuzz):
    config = json.loads((path := JOBS / "printed.json").read_text())
    folded = [f"model.layers.{each}.attention.n_heads" for each in ("{3..0}", "{0..999999}", "9")]
    names = [*config, *folded, *names_read(path)]
    fuzz(path.name, changes(names).map(lambda each: json.dumps(config | each, indent=2)))


@pytest.mark.parametrize("name", ["megatron.log", "torchtitan.log"])
def test_logs(fuzz, name):
    words = re.split(r"(\s+)", (JOBS / name).read_text())
    patches = st.sampled_from([*words, "0", "9" * 5000, "²", "\0", "\r", "{", "}", "\x1b["])
    edits = st.tuples(st.integers(0, len(words)), st.sampled_from([0, 1, 9, 999]), patches)

    def damaged(edits):
        kept = [*words]
        for at, removed, patch_ in edits:
            kept[at : at + removed] = [patch_]
        return "".join(kept)

    fuzz(name, st.lists(edits, min_size=1, max_size=3).map(damaged), devices=None)


def test_traces(fuzz, tmp_path):
    write_traces(tmp_path, [planted("1f1b", [0.01, 0.02], 2, 2)])
    trace = json.loads((tmp_path / "rank-0.json").read_text())
    names = ["Forward 999999999", "Backward 0", "PP:0F0", "PP:(0F0;1B0)OVERLAP_F_B", "PP:"]
    names += ["ProfilerStep#0", "Optimizer.step", "c10d::send", "enumerate(DataLoader)"]
    fields = st.one_of(
        st.tuples(st.just("name"), st.sampled_from(names)),
        st.tuples(st.just("cat"), st.sampled_from(["user_annotation", "kernel", "ignored"])),
        st.tuples(st.sampled_from(["ts", "dur", "tid", "args"]), st.just(1e18) | VALUES),
    )
    edits = st.tuples(st.integers(0, len(trace["traceEvents"])), st.sampled_from([1, 30]), fields)

    def damaged(edits):
        events = [*trace["traceEvents"]]
        for at, length, (key, value) in edits:
            events[at : at + length] = [each | {key: value} for each in events[at : at + length]]
        return json.dumps(trace | {"traceEvents": events})

    texts = st.lists(edits, min_size=1, max_size=3).map(damaged)
    fuzz("rank-0.json", texts, tmp_path / "rank-1.json")
