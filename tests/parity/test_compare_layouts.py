"""`compare` on tensors as frameworks hold them, and in 16 bits. The gradients here are drawn."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import pipesim

WIDTH, VOCAB = 32, 203


def model(blocks=4, experts=0, clones=False, vocab=VOCAB):
    """{name: (weight, gradient)}"""
    generator = np.random.default_rng(0)

    def drawn(*shape, constant=None):
        weight, gradient = 0.02 * generator.standard_normal((2, *shape), np.float32)
        return weight if constant is None else np.full_like(weight, constant), gradient

    tensors = {"embed.weight": drawn(vocab, WIDTH)}
    for index in range(blocks):
        block = {
            "norm.weight": drawn(WIDTH, constant=1),
            "qkv.weight": drawn(3 * WIDTH, WIDTH),
            "qkv.bias": drawn(3 * WIDTH, constant=0),
            "out.weight": drawn(WIDTH, WIDTH),
            "mlp.weight": drawn(WIDTH, WIDTH),
        } | {f"experts.{each}.weight": drawn(WIDTH, WIDTH) for each in range(experts)}
        for name, (weight, gradient) in block.items():
            first = tensors.get(f"layers.0.{name}") if clones else None
            tensors[f"layers.{index}.{name}"] = first[0] if first else weight, gradient
    return tensors | {
        "norm.weight": drawn(WIDTH, constant=1),
        "head.weight": tensors["embed.weight"],
    }


def in_stages(tensors, local=False):
    first = ("embed", "layers.0", "layers.1")
    last = {name: pair for name, pair in tensors.items() if not name.startswith(first)}
    if local:
        last = {
            n.replace("layers.2", "layers.0").replace("layers.3", "layers.1"): p
            for n, p in last.items()
        }
    return [{name: pair for name, pair in tensors.items() if name.startswith(first)}, last]


def tensor_shard(name, tensor, way):
    if "qkv" in name:
        return np.concatenate([np.split(part, 2)[way] for part in np.split(tensor, 3)])
    if name in ("embed.weight", "head.weight"):
        return np.split(np.pad(tensor, ((0, -len(tensor) % 16), (0, 0))), 2)[way]
    return np.split(tensor, 2, axis=1)[way] if "out" in name else tensor


def row_shard(name, tensor, way):
    return np.split(tensor, [1 + len(tensor) // 2])[way]


def sharded(stages, cut=tensor_shard):
    return [
        {name: tuple(cut(name, each, way) for each in pair) for name, pair in stage.items()}
        for stage in stages
        for way in range(2)
    ]


def by_expert(stages):
    def own(stage, way):
        kept = {n: pair for n, pair in stage.items() if f"experts.{1 - way}" not in n}
        return {name.replace("experts.1", "experts.0"): pair for name, pair in kept.items()}

    return [own(stage, way) for stage in stages for way in range(2)]


def times(factor, part, tensors):
    return {n: (w, g * np.float32(factor) if part in n else g) for n, (w, g) in tensors.items()}


@pytest.fixture
def compare(tmp_path):
    def run(ranks, reference, **options):
        files = {f"rank{number}": each for number, each in enumerate(ranks) if each}
        for file, tensors in (files | {"reference": reference}).items():
            flat = {
                f"{kind}/{name}": np.ascontiguousarray(each)
                for name, pair in tensors.items()
                for kind, each in zip(("weight", "grad"), pair, strict=True)
                if each is not None
            }
            save_file(flat, tmp_path / f"{file}.safetensors")
        return pipesim.compare(tmp_path, tmp_path / "reference.safetensors", **options)

    return run


LAYOUTS = {
    "own layer numbers": lambda t: in_stages(t, local=True),
    "wrapped": lambda t: [{f"_orig_mod.module.{n}": p for n, p in s.items()} for s in in_stages(t)],
    "renamed": lambda t: [
        {f"p{i}": pair for i, pair in enumerate(s.values())} for s in in_stages(t)
    ],
    "transposed": lambda t: [{n: (w.T, g.T) if "qkv" in n else (w, g) for n, (w, g) in t.items()}],
    "tensor shards": lambda t: sharded(in_stages(t, local=True)),
    "uneven row shards": lambda t: sharded(in_stages(t), row_shard),
    "experts": lambda t: by_expert(in_stages(t)),
    "replicas": lambda t: 2 * in_stages(t),
}


@pytest.mark.parametrize("clones", [False, True], ids=["distinct", "clones"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_passes_when_right_and_shows_a_factor_when_not(compare, layout, clones):
    reference = model(experts=2, clones=clones)
    right = compare(LAYOUTS[layout](reference), reference)
    assert (right.verdict, len(right.ties)) == ("pass", 1), right.evidence or right.message
    wrong = compare(LAYOUTS[layout](times(1.5, "layers.2.qkv", reference)), reference)
    assert wrong.cause == "gradient-scaled"
    assert all(each in wrong.evidence for each in ("1.5 times", "layers.2.qkv.bias"))


def test_large_shards_are_compared_beyond_their_sample(compare):
    reference = model(vocab=70_001)
    ranks = sharded(in_stages(reference))
    assert compare(ranks, reference).verdict == "pass"
    for rank, name in ((1, "embed.weight"), (3, "head.weight")):
        ranks[rank][name][1][1234] *= -1
    assert compare(ranks, reference).verdict == "fail"


@pytest.mark.parametrize("missing", range(4))
@pytest.mark.parametrize("layout", ["tensor shards", "uneven row shards", "experts", "replicas"])
def test_a_missing_rank_is_never_a_pass(compare, layout, missing):
    ranks = LAYOUTS[layout](reference := model(experts=2))
    ranks[missing] = None
    if layout == "replicas":
        assert compare(ranks, reference).verdict == "inconclusive"
    else:
        with pytest.raises(pipesim.ScenarioError, match="file missing"):
            compare(ranks, reference)


def test_spare_copies_and_unused_weights_are_left_out(compare):
    reference = model() | {"pooler.weight": (np.arange(9.0), None)}
    first, last = in_stages(reference)
    first["head.weight"] = reference["head.weight"][0], None
    assert compare([first, last], reference).verdict == "pass"
    last["pooler.weight"] = np.arange(9.0), np.ones(9)
    assert "The reference has no gradient for pooler" in compare([first, last], reference).evidence


def test_other_initial_weights_are_inconclusive(compare):
    reference = model()
    other = {name: (w if w.ndim == 1 else g, w) for name, (w, g) in reference.items()}
    result = compare(in_stages(other), reference)
    assert (result.verdict, "one checkpoint" in result.message) == ("inconclusive", True)


@pytest.mark.parametrize("local", [False, True])
def test_a_stage_that_loaded_the_first_stages_blocks(compare, local):
    reference = model()
    run = {
        name: (reference[name.replace(".2.", ".0.").replace(".3.", ".1.")][0], gradient[::-1])
        for name, (_, gradient) in reference.items()
    }
    result = compare(in_stages(run, local), reference)
    assert result.cause == "weights-misplaced"
    assert result.first_divergence.relative_error == pytest.approx(2**0.5, rel=0.1)


@pytest.mark.parametrize(
    ("factor", "part", "cause"),
    [
        (2, "experts", "expert-gradient-scaled"),
        (3, "experts", "gradient-scaled"),
        (2, "mlp", "gradient-scaled"),
    ],
)
def test_experts_are_named_only_for_the_factor_that_their_ranks_give(compare, factor, part, cause):
    reference = model(experts=2)
    assert compare(by_expert(in_stages(times(factor, part, reference))), reference).cause == cause


@pytest.mark.parametrize("rank", [0, 1])
def test_a_factor_of_one_over_m_on_one_of_two_stages_proves_nothing(compare, rank):
    ranks = in_stages(reference := model())
    ranks[rank] = times(1 / 4, "", ranks[rank])
    result = compare(ranks, reference, micro_batches=4)
    assert (result.cause, "0.25 times" in result.evidence) == ("gradient-scaled", True)


def test_a_norm_whose_gradient_tensor_ranks_never_summed(compare):
    ranks = sharded(in_stages(reference := model()))
    (weight, gradient), part = reference["norm.weight"], reference["layers.0.norm.weight"][1]
    ranks[2]["norm.weight"], ranks[3]["norm.weight"] = (weight, part), (weight, gradient - part)
    assert compare(ranks, reference).cause == "replica-gradient-not-reduced"


def in_bf16(tensors, noise):
    def rounded(weight, gradient):
        generator = np.random.default_rng(list(gradient.view(np.uint32).ravel()[:2]))
        noisy = gradient * generator.normal(1, noise, gradient.shape)
        return weight.astype(ml_dtypes.bfloat16), noisy.astype(ml_dtypes.bfloat16)

    return {name: rounded(*pair) for name, pair in tensors.items()}


@pytest.mark.parametrize(
    ("factor", "noise", "micro_batches", "verdict"),
    [
        (1, 0.008, 4, "pass"),
        (1.04, 0.008, 4, "fail"),
        (1, 0.03, 4, "inconclusive"),
        (1, 0.03, 128, "pass"),
        (1, 0.08, 4, "fail"),
    ],
)
def test_16_bits_need_no_flags(compare, factor, noise, micro_batches, verdict):
    run = in_bf16(times(factor, "layers.1", reference := model()), noise)
    result = compare(in_stages(run), reference, micro_batches=micro_batches)
    assert result.verdict == verdict
    assert any("could hide" in note for note in result.notes) == (verdict == "pass")


def clipped(tensors):
    norm = np.sqrt(sum(np.square(g, dtype=float).sum() for n, (_, g) in tensors.items()))
    return times(0.05 / norm, "", tensors)


def turned(tensors, parts, factor, noise):
    generator = np.random.default_rng(1)
    return {
        name: (weight, gradient * generator.normal(factor, noise, weight.shape).astype(np.float32))
        if name.startswith(parts)
        else (weight, gradient)
        for name, (weight, gradient) in tensors.items()
    }


EARLY, LATE = ("embed", "layers.0", "layers.1"), ("layers.2", "layers.3")


@pytest.mark.parametrize("finish", [clipped, dict], ids=["clipped", "unclipped"])
@pytest.mark.parametrize(
    ("parts", "factor", "noise", "verdict"),
    [
        (EARLY, 1.12, 0.04, "inconclusive"),
        (EARLY, 1.12, 0.0, "fail"),
        (EARLY, 1.5, 0.2, "fail"),
        (LATE, 1.12, 0.04, "fail"),
        (("layers.0",), 1.12, 0.04, "fail"),
    ],
)
def test_rounding_that_early_layers_magnify_is_no_failure(
    compare, finish, parts, factor, noise, verdict
):
    reference = {name: pair for name, pair in model().items() if name != "head.weight"}
    run = in_bf16(finish(turned(reference, parts, factor, noise)), 0.004)
    assert compare(in_stages(run), finish(reference), micro_batches=4).verdict == verdict


def test_a_stage_that_happens_to_have_the_whole_norm_was_not_clipped_alone(compare):
    reference = {name: pair for name, pair in model().items() if name != "head.weight"}
    reference = clipped(times(0.1, "layers", reference))
    run = in_bf16(clipped(turned(reference, ("",), 1, 0.3)), 0)
    result = compare(in_stages(run), reference, micro_batches=8)
    assert (result.verdict, result.cause) == ("fail", "unknown")


def test_a_short_last_shard_of_a_constant_is_not_taken_for_a_padded_one(compare):
    gradient = np.random.default_rng(2).standard_normal(33, np.float32)
    reference = model() | {"scale.weight": (np.ones_like(gradient), gradient)}
    ranks = sharded([reference], lambda _, tensor, way: np.array_split(tensor, 2)[way])
    assert compare(ranks, reference).verdict == "pass"


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("seed", range(4))
def test_shards_of_a_key_bias_are_not_placed_by_their_rounding(compare, seed, replicas):
    def with_bias(noise_seed):
        gradient = 0.02 * np.random.default_rng(9).standard_normal((3, 8), np.float32)
        gradient[1] = 1e-9 * np.random.default_rng([seed, noise_seed]).standard_normal(8)
        return model(blocks=1) | {"fused.bias": (np.zeros(24, np.float32), gradient.ravel())}

    def ranks(tensors):
        return [
            {n: tuple(np.array_split(each, 6)[way] for each in pair) for n, pair in tensors.items()}
            for way in range(6)
            for _ in range(replicas)
        ]

    run = with_bias(0)
    assert compare(ranks(run), with_bias(1)).verdict == "pass"
    run["fused.bias"][1][20:] = 0
    assert compare(ranks(run), with_bias(1)).verdict == "fail"


def test_a_missing_gradient_is_off_by_all_of_it(compare):
    reference = model()
    result = compare(in_stages(times(0, "layers.1.mlp", reference)), reference)
    [row] = [each for each in result.checks if not each.holds]
    assert result.first_divergence.relative_error == row.relative_error == 1


def test_unsummed_norms_show_without_a_reference(compare, tmp_path):
    ranks = sharded(in_stages(reference := model()))
    weight, gradient = reference["norm.weight"]
    ranks[3]["norm.weight"] = weight, gradient[::-1]
    compare(ranks, reference)
    result = pipesim.compare(sorted(tmp_path.glob("rank*")))
    assert result.cause == "replica-gradient-not-reduced"
    assert result.ties == [["embed.weight", "head.weight"]]
