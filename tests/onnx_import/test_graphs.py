"""What a file becomes: layers, weights, ties and a batch axis."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx_kit import drawn_inputs, evaluated, random, scenario_for, verify_on, write_model

import pipesim
from pipesim.model.sources import build_graph

LANGUAGE_MODEL = """(int64[N, S] ids) => (float[N, S, 11] logits) {
    embedded = Gather(table, ids)
    hidden = Tanh(embedded)
    logits = MatMul(hidden, head)
}"""
BINARY_CNN = """(float[N, 3, 8, 8] x) => (float[N, 4] y) {
    signs = Sign(filters)
    a = Conv<pads = [1, 1, 1, 1]>(x, signs)
    b = BatchNormalization(a, scale, shift, mean, variance)
    c = PRelu(b, slope)
    d = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)
    e = Sign(d)
    axes = Constant<value_ints = [2, 3]>()
    f = ReduceMean<keepdims = 0>(d, axes)
    g = ReduceMean<keepdims = 0>(e, axes)
    h = Add(f, g)
    y = Gemm(h, w, bias)
}"""


def binary_cnn(folder):
    vectors = {name: random(6, seed=i) for i, name in enumerate(["scale", "shift", "mean"])}
    others = {"filters": random(6, 3, 3, 3), "slope": random(6, 1, 1), "w": random(6, 4)}
    return write_model(
        folder, BINARY_CNN, variance=random(6) ** 2 + 1, bias=random(4), **vectors, **others
    )


def check_against_evaluator(path, folder, **keys):
    data = drawn_inputs(path, **keys)
    parity = verify_on(path, data, folder, **keys)
    assert parity.verdict == "pass", parity.message
    found = next(iter(parity.outputs.values()))
    np.testing.assert_allclose(found, evaluated(path, data), rtol=1e-4, atol=1e-5)
    return parity


def ties(path, **keys):
    estimate = pipesim.estimate(scenario_for(path, **keys))
    return {tie.weight: (tie.uses, tie.devices) for tie in estimate.ties}


def test_a_binary_network_over_four_devices(tmp_path):
    path = binary_cnn(tmp_path)
    check_against_evaluator(path, tmp_path, parallel__pipeline=4)
    graph = build_graph(scenario_for(path))
    assert [layer.name for layer in graph.layers] == list("abcdefghy")
    assert graph.parameters == 162 + 4 * 6 + 6 + 24 + 4


def test_random_weights_keep_the_signal_and_replace_the_files(tmp_path):
    parity = pipesim.verify(scenario_for(binary_cnn(tmp_path), model__weights="random"))
    assert parity.verdict == "pass"
    assert not np.allclose(parity.weights["w"], random(6, 4))
    assert (parity.weights["variance"] > 0).all()


@pytest.mark.parametrize(("dtype", "item_bytes"), [("fp64", 8), ("fp16", 2), ("bf16", 2)])
def test_another_number_format(tmp_path, dtype, item_bytes):
    outcome = pipesim.run(scenario_for(binary_cnn(tmp_path), model__dtype=dtype))
    assert outcome.parity.verdict == "pass"
    held = sum(device.peak_by_kind_bytes["weights"] for device in outcome.estimate.devices)
    assert held == outcome.estimate.parameters * item_bytes


def test_weights_from_a_safetensors_file(tmp_path):
    from safetensors.numpy import save_file

    path = write_model(tmp_path, LANGUAGE_MODEL, table=random(11, 4), head=random(11, 4).T)
    save_file({"table": (table := random(11, 4, seed=1))}, tmp_path / "w.safetensors")
    ids = np.arange(18).reshape(6, 3) % 11
    parity = verify_on(path, {"ids": ids}, tmp_path, model__weights=str(tmp_path / "w.safetensors"))
    np.testing.assert_allclose(parity.outputs["logits"], np.tanh(table[ids]) @ table.T, atol=1e-5)


def test_an_initializer_read_twice_is_a_tie(tmp_path):
    text = """(float[N, 4] x) => (float[N, 4] y) {
        a = MatMul(x, w)  b = Mul(a, half)
        same = Identity(w)  c = MatMul(b, same)  y = Mul(c, half)
    }"""
    path = write_model(tmp_path, text, w=random(4, 4), half=np.float32(0.5))
    assert ties(path) == {"w": (2, [0, 1])}
    check_against_evaluator(path, tmp_path)


def test_a_transposed_copy_is_the_tie_that_it_was(tmp_path):
    path = write_model(tmp_path, LANGUAGE_MODEL, head=random(11, 4).T, table=random(11, 4))
    assert ties(path, batch__seq=3) == {"table": (2, [0, 1])}
    assert build_graph(scenario_for(path, batch__seq=3)).parameters == 44
    check_against_evaluator(path, tmp_path, batch__seq=3)
    untied = pipesim.verify(scenario_for(path, batch__seq=3, runtime={"tie_init": "independent"}))
    assert untied.cause == "tie-init-differs"


def test_a_copy_that_differs_in_one_value_is_no_tie(tmp_path):
    head = random(11, 4).T.copy()
    head[1, 9] += 1e-6
    path = write_model(tmp_path, LANGUAGE_MODEL, table=random(11, 4), head=head)
    assert ties(path, batch__seq=3) == {}


def test_cloned_layers_are_no_tie(tmp_path):
    text = "(float[N, 4] x) => (float[N, 4] y) { a = MatMul(x, v)  y = MatMul(a, w) }"
    assert ties(write_model(tmp_path, text, v=random(4, 4), w=random(4, 4))) == {}


@pytest.mark.parametrize("operator", ["Mul", "Add", "Max"])
def test_operand_order_never_matters(tmp_path, operator):
    seen = []
    for operands in ("x, scale", "scale, x"):
        text = f"(float[N, 8, 5, 5] x) => (float[N, 8, 5, 5] y) {{ y = {operator}({operands}) }}"
        path = write_model(tmp_path, text, scale=random(1, 8, 1, 1))
        outcome = pipesim.run(scenario_for(path, parallel__pipeline=1))
        graph = outcome.estimate.setup.graph
        (layer,) = graph.layers
        specs, (node,) = graph.specs_inside(layer), layer.body.nodes
        (kernel,) = node.op.kernels([specs[name] for name in node.operands], specs["y"])
        assert kernel.moved_bytes == 4 * (2 * 400 + 8)
        result = outcome.parity.outputs["y"].tobytes()
        seen.append((node, layer.inputs, layer.weights, outcome.estimate.step_time_s, result))
    assert seen[0] == seen[1]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_folding_shapes_does_not_freeze_the_batch(tmp_path, size):
    text = """(float[N, 3, 4] x) => (float[N, 16] y) {
        batch = Shape<end = 1>(x)
        tokens_shape = Concat<axis = 0>(batch, one, four)
        tokens = Expand(token, tokens_shape)
        longer = Concat<axis = 1>(tokens, x)
        time_first = Transpose<perm = [1, 0, 2]>(longer)
        rows = Mul(batch, four)
        flat_shape = Concat<axis = 0>(rows, four)
        flat = Reshape(time_first, flat_shape)
        mixed = MatMul(flat, w)
        back_shape = Concat<axis = 0>(four, batch, four)
        back = Reshape(mixed, back_shape)
        batch_first = Transpose<perm = [1, 0, 2]>(back)
        y = Flatten(batch_first)
    }"""
    path = write_model(tmp_path, text, one=[1], four=[4], token=random(1, 1, 4), w=random(4, 4))
    batch = {"micro_batch_size": size, "batches_per_step": 6 // size}
    check_against_evaluator(path, tmp_path, batch=batch, parallel__pipeline=7)


def test_a_branch_on_a_shape_is_taken_at_import(tmp_path):
    text = """(float[N, 4, 1] x) => (float[N, 4] y) {
        last = Shape<start = 2>(x)
        is_one = Equal(last, one)
        squeezed = If(is_one) <
            then_branch = yes () => (float[N, 4] a) { a = Squeeze(x, two) },
            else_branch = no () => (float[N, 4] b) { b = Identity(x) }
        >
        y = Tanh(squeezed)
    }"""
    check_against_evaluator(write_model(tmp_path, text, one=[1], two=[2]), tmp_path)


def test_a_file_with_a_fixed_batch_runs_once_for_each_sample(tmp_path):
    text = """(float[1, 3, 4] x) => (float[1, 16] y) {
        longer = Concat<axis = 1>(token, x)
        rows = Reshape(longer, square)
        mixed = MatMul(rows, rows)
        y = Reshape(mixed, flat)
    }"""
    path = write_model(tmp_path, text, token=random(1, 1, 4), square=[4, 4], flat=[1, 16])
    x = random(6, 3, 4)
    parity = verify_on(path, {"x": x}, tmp_path, parallel__pipeline=4)
    wanted = np.concatenate([evaluated(path, {"x": each[None]}) for each in x])
    assert parity.verdict == "pass"
    np.testing.assert_allclose(parity.outputs["y"], wanted, atol=1e-5)


def test_what_is_folded_from_a_weight_and_read_twice_crosses_cuts(tmp_path):
    text = """(float[N, 4] x) => (float[N, 4] y) {
        bias = Cos(w)  a = Add(x, bias)  b = Tanh(a)  y = Mul(b, bias)
    }"""
    path = write_model(tmp_path, text, w=random(4))
    assert ties(path, parallel__pipeline=4) == {}
    check_against_evaluator(path, tmp_path, parallel__pipeline=4)


def test_outputs_have_their_samples_first(tmp_path):
    text = """(float[N, 3, 4] x) => (float[M, 4] rows, float[3, N, 4] turned, float[4] fixed) {
        rows = Flatten<axis = 2>(x)
        turned = Transpose<perm = [1, 0, 2]>(x)
        fixed = Neg(w)
    }"""
    x = random(6, 3, 4)
    parity = verify_on(write_model(tmp_path, text, w=random(4)), {"x": x}, tmp_path)
    assert parity.verdict == "pass"
    np.testing.assert_array_equal(parity.outputs["rows"], x.reshape(18, 4))
    np.testing.assert_array_equal(parity.outputs["turned"], x)
    np.testing.assert_array_equal(parity.outputs["fixed"], np.tile(-random(4), (6, 1)))
    assert len(parity.warnings) == 2


def test_a_model_that_mixes_samples_fails_parity(tmp_path):
    text = "(float[N, 4] x) => (float[N, 4] y) { a = Softmax<axis = 0>(x)  y = Tanh(a) }"
    assert pipesim.verify(scenario_for(write_model(tmp_path, text))).verdict == "fail"


def test_random_inputs_are_valid_and_meaningful(tmp_path):
    text = """(int64[N, S] ids, int32[N, S] types, int64[N, S] attention_mask,
               int64[N, S] position_ids) => (float[N, S] y) {
        flat = Identity(ids)  wide = Cast<to = 7>(types)
        a = Gather(words, flat)  b = Gather(kinds, wide)  c = Gather(places, position_ids)
        kept = Cast<to = 1>(attention_mask)
        summed = Sum(a, b, c)
        y = Mul(summed, kept)
    }"""
    path = write_model(tmp_path, text, words=random(9), kinds=random(2), places=random(40))
    data = drawn_inputs(path, batch__seq=32)
    assert set(data["ids"].flat) == set(range(9)) and set(data["types"].flat) == {0, 1}
    assert (data["position_ids"] == np.arange(32)).all()
    mask = data["attention_mask"]
    assert mask[:, :16].all() and not mask.all() and (np.diff(mask) <= 0).all()
    assert pipesim.verify(scenario_for(path, batch__seq=32)).verdict == "pass"


def test_a_decoders_cache_starts_empty(tmp_path):
    text = """(float[N, S, 4] x, float[N, past_sequence_length, 4] past) => (float[N, T, 4] y) {
        present = Concat<axis = 1>(past, x)  y = Tanh(present)
    }"""
    parity = pipesim.verify(scenario_for(write_model(tmp_path, text), batch__seq=5))
    assert (parity.verdict, parity.outputs["y"].shape) == ("pass", (6, 5, 4))


def test_an_estimate_does_not_load_external_weights(tmp_path):
    text = "(float[N, 1024] x) => (float[N, 1024] y) { a = MatMul(x, w)  y = Tanh(a) }"
    path = write_model(tmp_path, text, w=(weight := random(1024, 1024)))
    onnx.save(onnx.load(path), path, save_as_external_data=True)
    pipesim.estimate(scenario := scenario_for(path))  # so that imports are not counted
    tracemalloc.start()
    pipesim.estimate(scenario)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < weight.nbytes / 4


def test_ties_are_found_in_external_data(tmp_path):
    path = write_model(tmp_path, LANGUAGE_MODEL, table=random(11, 4), head=random(11, 4).T)
    onnx.save(onnx.load(path), path, save_as_external_data=True, size_threshold=0)
    assert ties(path, batch__seq=3) == {"table": (2, [0, 1])}
    check_against_evaluator(path, tmp_path, batch__seq=3)


def test_rounding_at_the_step_of_a_sign_is_no_fault(tmp_path):
    """Each sum cancels but for rounding, which depends on how many rows a product is given."""
    text = "(float[N, 512] x) => (float[N, 64] y) { a = MatMul(x, w)  y = Sign(a) }"
    x, w = random(6, 512).astype(float), random(512, 64).astype(float)
    w[:, :32] -= np.linalg.pinv(x) @ x @ w[:, :32]
    path = write_model(tmp_path, text, w=w.astype(np.float32))
    batch = {"micro_batch_size": 1, "batches_per_step": 6}
    assert verify_on(path, {"x": x}, tmp_path, batch=batch).verdict == "pass"


def test_top_k_and_sequences(tmp_path):
    text = """(float[N, 6] x) => (float[N, 2, 2] y) {
        two = Constant<value_int = 2>()
        last = Constant<value_int = -1>()
        count = Constant<value_ints = [2]>()
        a = MatMul(x, w)
        parts = SplitToSequence<axis = 1>(a, two)
        b = SequenceAt(parts, last)
        top, places = TopK(a, count)
        pair = SequenceConstruct(b, top)
        y = ConcatFromSequence<axis = 2, new_axis = 1>(pair)
    }"""  # the evaluator of onnx 1.17 stacks along the last axis, whichever is given
    path = write_model(tmp_path, text, w=random(6, 6))
    check_against_evaluator(path, tmp_path, parallel__pipeline=2)


@pytest.mark.parametrize(
    "edit",
    [
        "edited = SequenceInsert(parts, b)",
        "edited = SequenceInsert(parts, b, one)",
        "edited = SequenceErase(parts)",
        "edited = SequenceErase(parts, one)",
        "empty = SequenceEmpty()  edited = SequenceInsert(empty, b)",
        "length = SequenceLength(parts)  last = Sub(length, one)  c = SequenceAt(parts, last)"
        "  edited = SequenceConstruct(c, b)",
    ],
)
def test_a_sequence_is_edited(tmp_path, edit):
    text = f"""(float[N, 6] x) => (float[N, width] y) {{
        one = Constant<value_int = 1>()
        two = Constant<value_int = 2>()
        a = MatMul(x, w)
        b = Tanh(a)
        parts = SplitToSequence<axis = 1>(a, two)
        {edit}
        y = ConcatFromSequence<axis = 1>(edited)
    }}"""
    check_against_evaluator(write_model(tmp_path, text, w=random(6, 6)), tmp_path)


@pytest.mark.parametrize("mask", [np.triu(np.full((4, 4), -1e9), 1), np.tri(4)])
def test_a_mask_and_a_scalar_are_no_ties(tmp_path, mask):
    text = """(float[N, 4, 4] x) => (float[N, 4, 4] y) {
        a = Add(x, mask)
        b = Mul(a, scale)
        c = Softmax(b)
        d = MatMul(c, w)
        e = Add(d, mask)
        f = Mul(e, scale)
        g = Softmax(f)
        y = MatMul(g, w)
    }"""
    constants = {"mask": mask.astype(np.float32), "scale": np.array([0.5], np.float32)}
    path = write_model(tmp_path, text, w=random(4, 4), **constants)
    assert list(ties(path, parallel__pipeline=2)) == ["w"]
    check_against_evaluator(path, tmp_path, parallel__pipeline=2)
