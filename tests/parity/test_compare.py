"""`pipesim compare` on files from real runs, and on files with something wrong."""

import json
import tracemalloc
from pathlib import Path

import ml_dtypes  # noqa: F401 - teaches NumPy bf16
import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file
from scenario_kit import tiny_lm

import pipesim
from pipesim.cli import main
from pipesim.ops.tensors import dense
from pipesim.parity.simulated.side_by_side import SideBySide
from pipesim.progress import silent
from pipesim.search.prepare import prepare

DUMPS = Path(__file__).with_name("dumps")
EXPECTED = json.loads((DUMPS / "expected.json").read_text())
FILES = ("rank0", "rank1", "reference")
RIGHT, RIGHT_IN_BF16, NOT_REDUCED = "case04", "case02", "case06"


def paths(case):
    return [DUMPS / case / f"{name}.safetensors" for name in FILES]


def edited(folder, edit, case=RIGHT, ending="safetensors"):
    """`edit` is given the tensors of rank 0, rank 1 and the reference."""
    contents = [load_file(path) for path in paths(case)]
    edit(*contents)
    files = [folder / f"{name}.{ending}" for name in FILES]
    for tensors, path in zip(contents, files, strict=True):
        if ending == "npz":
            np.savez(path, **{key: value.astype("f4") for key, value in tensors.items()})
        else:
            save_file(tensors, path)
    return files[:2], files[2]


def scale(factor, *files, only=""):
    for tensors in files:
        for key in tensors:
            if key.startswith(f"grad/{only}"):
                tensors[key] = (tensors[key] * factor).astype(tensors[key].dtype)


def flip(tensors, key):
    tensors[key] = tensors[key][::-1].copy()


@pytest.mark.parametrize("is_told", [True, False], ids=["told", "blind"])
@pytest.mark.parametrize("case", EXPECTED)
def test_real_runs(case, is_told):
    *ranks, reference = paths(case)
    expected = EXPECTED[case]
    told = {key: expected[key] for key in ("ties", "micro_batches") if is_told}
    result = pipesim.compare(ranks, reference=reference, **told)
    assert (result.verdict, result.cause) == (expected["verdict"], expected["cause"])
    assert [set(tie) for tie in result.ties] == [set(tie) for tie in expected["ties"]]
    assert result.basis == "tensors"


def test_the_evidence_gives_the_error_that_the_divergence_does():
    *ranks, reference = paths(NOT_REDUCED)
    result = pipesim.compare(ranks, reference=reference)
    assert f"off by {result.first_divergence.relative_error:.0%} on device 0" in result.evidence


@pytest.mark.parametrize(("case", "status"), [(RIGHT, 0), (NOT_REDUCED, 1)])
def test_the_command(case, status):
    *ranks, reference = map(str, paths(case))
    arguments = ["compare", *ranks, "--reference", reference, "--tie", "wte.weight=lm_head.weight"]
    done = CliRunner().invoke(main, [*arguments, "--json"])
    assert (done.exit_code, json.loads(done.stdout)["cause"]) == (status, EXPECTED[case]["cause"])


@pytest.mark.parametrize("case", [RIGHT, RIGHT_IN_BF16])
@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda a, b, _: scale(1.7, a, b), "gradient-scaled"),
        (lambda a, b, _: scale(1.07, a, b), "gradient-scaled"),
        (lambda a, b, _: scale(-1, a, only="wpe"), "gradient-scaled"),
        (lambda a, b, _: scale(0.5, b, only="ln_f.weight"), "gradient-scaled"),
        (lambda a, b, _: scale(0.5, a, only="h.0.mlp"), "gradient-scaled"),
        (lambda a, b, _: scale(4, b), "gradient-scaled"),
        (lambda a, b, _: scale(0, b, only="ln_f"), "unknown"),
        (lambda a, b, _: b.pop("grad/ln_f.bias"), "unknown"),
        (lambda a, b, _: scale(np.nan, b, only="lm_head"), "not-finite"),
        (lambda a, b, _: flip(b, "grad/lm_head.weight"), "unknown"),
        (lambda a, b, _: flip(a, "weight/wpe.weight"), "unknown"),
    ],
)
def test_other_patterns_are_caught_but_not_guessed(tmp_path, case, edit, cause):
    result = pipesim.compare(*edited(tmp_path, edit, case))
    assert (result.verdict, result.cause) == ("fail", cause), result.evidence


def test_bf16_that_was_saved_wider_raises_no_alarm(tmp_path):
    assert (
        pipesim.compare(*edited(tmp_path, lambda *_: None, RIGHT_IN_BF16, "npz")).verdict == "pass"
    )


def test_a_reference_with_one_name_for_the_tie(tmp_path):
    def deduplicate(a, b, reference):
        del reference["weight/lm_head.weight"], reference["grad/lm_head.weight"]

    result = pipesim.compare(*edited(tmp_path, deduplicate, NOT_REDUCED))
    assert result.cause == "tie-gradient-not-reduced"


def simulated_gradients(path, **keys):
    scenario = pipesim.load(tiny_lm(batch__padding=0.4, training__steps=1, **keys))
    runs = SideBySide(prepare(scenario), np.dtype("f4"))
    runs.go(silent)
    held = [(name, rank) for rank in runs.run.ranks for name in rank.names]
    save_file({f"grad/{name}": dense(rank.reduced(name)[0]) for name, rank in held}, path)
    return path


@pytest.mark.parametrize("tied", [False, True])
def test_a_tables_rows_tell_a_mean_of_means_from_other_dropout_masks(tmp_path, tied):
    def run(name, **keys):
        return simulated_gradients(tmp_path / name, model__transformer__tied=tied, **keys)

    reference = run("reference")
    means = run("means", runtime__loss_scaling="mean-of-means")
    assert pipesim.compare(means, reference).cause == "mean-of-means"
    assert pipesim.compare(run("masks", model__dropout=0.1), reference).cause == "unknown"


def test_clipping_by_stage_shows_in_small_gradients(tmp_path):
    def clip(*files):
        for tensors in files:
            scale(0.01, tensors)
            names = (k for k in tensors if k.startswith("grad/"))
            distinct = {tensors[k].tobytes(): tensors[k] for k in names}.values()
            norm = np.linalg.norm(np.concatenate([each.ravel() for each in distinct]))
            scale(1e-4 / (norm + 1e-6), tensors)

    assert pipesim.compare(*edited(tmp_path, clip)).cause == "clip-norm-per-stage"


def test_a_second_division_shows_through_clipping(tmp_path):
    files = edited(tmp_path, lambda a, b, _: scale(1.3, a, b), "case03")
    assert pipesim.compare(*files).cause == "tie-gradient-scaled-twice"


def test_one_gradient_with_the_digits_of_bf16_shows_autocast(tmp_path):
    def round_one(_, __, reference):
        key = "grad/h.0.mlp.0.weight"
        reference[key] = reference[key].astype("bfloat16").astype("f4")

    files = edited(tmp_path, round_one)
    assert pipesim.compare(*files).verdict == "pass"
    assert pipesim.compare(*files, precision="fp32").verdict == "fail"


@pytest.mark.parametrize("case", [RIGHT_IN_BF16, "case03"])
@pytest.mark.parametrize("factor", [0, np.inf, np.nan])
@pytest.mark.parametrize("only", ["", "h.1", ("wte", "lm_head")])
def test_wild_values_are_a_failure_and_no_crash(tmp_path, case, factor, only):
    def spoil(a, b, _):
        for prefix in [only] if isinstance(only, str) else only:
            scale(factor, a, b, only=prefix)

    with np.errstate(all="ignore"):
        result = pipesim.compare(*edited(tmp_path, spoil, case))
    assert json.loads(result.to_json())["verdict"] == "fail"


def test_zero_gradients_prove_nothing(tmp_path):
    assert (
        pipesim.compare(*edited(tmp_path, lambda *files: scale(0, *files))).verdict
        == "inconclusive"
    )


@pytest.mark.parametrize(
    ("drift", "verdict"), [(0, "inconclusive"), (1e-6, "fail"), (0.03, "fail")]
)
def test_checkpoints_alone(tmp_path, drift, verdict):
    def to_checkpoints(*files):
        for tensors in files:
            bare = {k.removeprefix("weight/"): v for k, v in tensors.items() if "grad/" not in k}
            tensors.clear()
            tensors |= bare
        head = files[1]["lm_head.weight"]
        head += np.random.default_rng(0).normal(0, drift, head.shape)

    result = pipesim.compare(edited(tmp_path, to_checkpoints)[0])
    assert (result.verdict, result.cause) == (verdict, "tie-copies-differ" if drift else None)
    assert result.ties == [["wte.weight", "lm_head.weight"]]


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda a, b, r: [b.pop(k) for k in list(b) if "grad/" in k], r"rank1.* has no grad/"),
        (lambda a, b, r: b.update({"grad/stray": np.arange(3.0)}), r"stray in .*rank1"),
        (
            lambda a, b, r: a.update({"grad/wpe.weight": np.ones((2, 2))}),
            r"grad/wpe\.weight in .*rank0",
        ),
        (lambda a, b, r: b.clear(), r"rank1.* has no named tensors"),
    ],
)
def test_files_that_do_not_match(tmp_path, edit, named):
    with pytest.raises(pipesim.ScenarioError, match=named):
        pipesim.compare(*edited(tmp_path, edit))


def test_other_bad_input(tmp_path):
    first, second, reference = paths(RIGHT)
    (short := tmp_path / "short.safetensors").write_bytes(second.read_bytes()[:-100])
    np.savez(objects := tmp_path / "objects.npz", x=np.array([{}]))
    (empty := tmp_path / "empty").mkdir()
    for ranks, options, named in [
        ([first], {}, "rank's file missing"),
        ([first, short], {}, "short.safetensors"),
        ([first, tmp_path / "absent.safetensors"], {}, "absent.safetensors"),
        ([first, tmp_path / "rank1.pt"], {}, "pickle"),
        ([first, empty], {}, "has no .safetensors"),
        ([first, objects], {}, "objects.npz"),
        ([first, second, reference], {}, "given twice"),
        ([first, second], {"ties": ["wte.weight=lm_haed.weight"]}, "Did you mean 'lm_head.weight'"),
        ([first, second], {"ties": ["h.0.c_proj.weight=h.1.c_proj.weight"]}, "not tied there"),
        ([first, second], {"micro_batches": 0}, "at least 1"),
        ([first, second], {"precision": "int4"}, "bf16"),
    ]:
        with pytest.raises(pipesim.ScenarioError, match=named):
            pipesim.compare(ranks, reference, **options)


def test_it_holds_a_few_tensors_at_a_time(tmp_path):
    generator = np.random.default_rng(0)
    keys = [f"{kind}/{index}" for kind in ("weight", "grad") for index in range(20)]
    tensors = {key: generator.random((512, 512), np.float32) for key in keys}
    for name in ("rank0", "reference"):
        save_file(tensors, tmp_path / name)
    tracemalloc.start()
    result = pipesim.compare([tmp_path / "rank0"], tmp_path / "reference")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result.verdict == "pass"
    assert peak_bytes < (tmp_path / "rank0").stat().st_size / 4


def test_copies_that_never_were_equal_must_be_named(tmp_path):
    def redraw(_, second, __):
        second["weight/lm_head.weight"] = second["weight/lm_head.weight"][::-1].copy()

    ranks, reference = edited(tmp_path, redraw)
    blind = pipesim.compare(ranks)
    assert blind.verdict == "inconclusive"
    assert pipesim.compare(ranks, ties=[blind.message.split()[-1]]).cause == "tie-copies-differ"
    assert pipesim.compare(ranks, reference).cause == "tie-init-differs"
