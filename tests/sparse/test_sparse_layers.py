"""Sparse inputs, sparse weights and batch norm in explicit graphs."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from scenario_kit import with_keys
from scipy import sparse

import pipesim
from pipesim import ScenarioError
from pipesim.model.sparse.sparsity import PowerLaw, Uniform
from pipesim.numerics.data import Feed
from pipesim.parity.simulated.footprint import footprint
from pipesim.schedule.actions import Kind

SGD = {"optimizer": "sgd", "lr": 0.1}
PRODUCT = {"op": "matmul", "width": 3}


def chain(x, *layers, **keys):
    """The layers are called l0, l1, ... and spread over two devices."""
    named = [{"name": f"l{index}"} | each for index, each in enumerate(layers)]
    scenario = {
        "model": {"inputs": {"x": x}, "layers": named},
        "batch": {"micro_batch_size": 4, "batches_per_step": 2},
        "hardware": {"device": "h100-sxm"},
        "parallel": {"pipeline": min(2, len(layers))},
    }
    return with_keys(scenario, **keys)


def fed(estimate, step=0):
    return Feed(estimate.setup.job, estimate.setup.graph, np.dtype(np.float64)).batch(step)


def test_a_power_law_doubles_its_rows_until_the_budget_is_spent():
    generator = np.random.default_rng(0)
    assert list(PowerLaw(0.5).lengths(generator, 5, 16)) == [2, 4, 8, 16, 10]
    lengths = PowerLaw(0.005).lengths(generator, 128, 10**6)
    assert (lengths.sum(), set(lengths[19:])) == (640_000, {1})


@pytest.mark.parametrize("pattern", [Uniform(0.29), Uniform(1), PowerLaw(0.29)])
def test_a_matrix_has_exactly_its_density_in_distinct_places(pattern):
    generator = np.random.default_rng(0)
    matrix = pattern.matrix(generator, pattern.lengths(generator, 10, 10), 10)
    assert np.count_nonzero(matrix.toarray()) == round(100 * pattern.density)


@pytest.mark.parametrize(
    "x",
    [{"density": 0.1}, {"density": 0.1, "distribution": "powerlaw"}, {"lookups": [0, 9]}],
    ids=str,
)
def test_the_counted_non_zeros_are_those_that_are_fed(x):
    estimate = pipesim.estimate(chain({"shape": [200]} | x, PRODUCT))
    counted = [specs["x"].nonzeros for specs in estimate.setup.graph.uneven_inputs]
    for step in (0, 1):
        rows = fed(estimate, step)["x"]
        assert counted == [rows[:4].nnz, rows[4:].nnz]


def test_a_power_law_shows_as_uneven_work_and_uneven_transfers():
    def spans_s(distribution):
        x = {"shape": [10**6], "density": 0.01, "distribution": distribution}
        batch = {"micro_batch_size": 32, "batches_per_step": 4}
        estimate = pipesim.estimate(
            chain(x, {"op": "to_csr"}, PRODUCT | {"width": 256}, batch=batch)
        )
        program, timeline = estimate.setup.program, estimate.timeline
        products = (program.tasks.kind == Kind.F.value) & (program.tasks.stage == 1)
        wire_s = estimate.setup.layout.costs.transfer(program.routes[0]).wire_s
        return (timeline.end_s - timeline.start_s)[products], wire_s

    for even_s, uneven_s in zip(spans_s("uniform"), spans_s("powerlaw"), strict=True):
        assert even_s.max() < 1.02 * even_s.min()
        assert uneven_s[0] > 10 * uneven_s[1:].max()


CSR, DENSE = {"shape": [30], "density": 0.2}, {"shape": [30]}
HIDDEN, HEAD = {"op": "linear", "width": 12}, {"op": "linear", "width": 3}


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"training": SGD},
        {"training": {"lr": 0.01}, "model__dtype": "bf16", "parallel__data": 2},
    ],
    ids=["inference", "sgd", "adamw"],
)
@pytest.mark.parametrize(
    "model",
    [
        (CSR, PRODUCT, HEAD),
        (CSR, HIDDEN, HEAD),
        (CSR, {"op": "to_csr"}, PRODUCT | {"storage": "row_sparse", "density": 0.5}),
        (CSR, {"op": "to_dense"}, HEAD),
        (DENSE, HIDDEN, PRODUCT | {"storage": "csr", "density": 0.5}),
        (DENSE, HIDDEN, {"op": "relu"}, {"op": "to_csr", "density": 0.5}, PRODUCT, HEAD),
        (DENSE, HIDDEN, {"op": "to_row_sparse"}, {"op": "to_dense"}, HEAD),
    ],
    ids=lambda model: "-".join(each.get("storage", each["op"]) for each in model[1:]),
)
def test_casts_and_products_pass_across_a_cut(model, keys):
    assert pipesim.run(chain(*model, **keys)).ok


def test_a_sparse_weight_takes_only_what_it_stores():
    pruned = PRODUCT | {"width": 100, "storage": "csr", "density": 0.1}
    run = pipesim.run(chain(DENSE, pruned))
    assert run.estimate.parameters == 300
    stored_bytes = sum(each.nbytes for each in run.parity.weights.values())
    assert run.estimate.devices[0].peak_by_kind_bytes["weights"] == stored_bytes == 4 * (600 + 31)


@pytest.mark.parametrize(
    ("x", "lookup"),
    [
        ({"shape": [40], "lookups": [1, 3]}, {"op": "embedding_bag"}),
        ({"shape": [2], "dtype": "int"}, {"op": "embedding", "vocab": 40, "sparse_gradient": True}),
    ],
)
def test_a_row_sparse_gradient_joins_that_of_a_tied_head(x, lookup):
    table = lookup | {"width": 8, "weight": "table"}
    scenario = chain(x, table, {"op": "linear", "weight": "table"}, training=SGD)
    assert pipesim.verify(scenario).verdict == "pass"
    faulty = with_keys(scenario, runtime={"tie_gradient": "none"})
    assert pipesim.verify(faulty).cause == "tie-gradient-not-reduced"


def test_a_gradient_is_costed_as_row_sparse_unless_a_dense_head_shares_the_table():
    def gradient_bytes(lookup, head):
        table = {"op": "embedding", "vocab": 10**6, "width": 8} | lookup
        scenario = chain({"shape": [2], "dtype": "int"}, table, head, training=SGD)
        return pipesim.estimate(scenario).devices[0].peak_by_kind_bytes["gradients"]

    assert gradient_bytes({"sparse_gradient": True}, HEAD) == 16 * (8 * 4 + 4)
    assert gradient_bytes({}, HEAD) == 10**6 * 8 * 4
    tied = {"op": "linear", "weight": "table"}
    assert gradient_bytes({"sparse_gradient": True, "weight": "table"}, tied) == 10**6 * 8 * 4


def million_wide(layer, **keys):
    batch = {"micro_batch_size": 32, "batches_per_step": 4}
    return chain({"shape": [10**6], "density": 0.001}, layer, HEAD, batch=batch, **keys)


def test_an_estimate_makes_no_data():
    pipesim.estimate(chain(CSR, PRODUCT))  # loads the modules
    tracemalloc.start()
    pipesim.estimate(million_wide(PRODUCT))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 128_000 * 4


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(
    ("op", "keys"), [("matmul", {}), ("linear", {}), ("matmul", {"training": SGD})], ids=str
)
def test_a_million_columns_are_never_densified(op, keys):
    scenario = million_wide({"op": op, "width": 32}, **keys)
    program = (
        f"import pipesim; run = pipesim.run({scenario});"
        "assert run.ok and not run.parity.miniature;"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    peak_bytes = 1024 * int(subprocess.check_output([sys.executable, "-c", program]))
    assert peak_bytes - 10**6 * 32 * 4 < 300e6


@pytest.mark.parametrize(
    ("op", "training", "most_weights"),
    [
        ("matmul", SGD, 1.7),
        ("matmul", SGD | {"weight_decay": 0.1}, 3.7),
        ("matmul", {"optimizer": "adamw"}, 5),
        ("linear", SGD, 5.3),
    ],
    ids=str,
)
def test_training_a_wide_table_stays_within_its_footprint(op, training, most_weights):
    batch = {"micro_batch_size": 32, "batches_per_step": 4}
    x, layer = {"shape": [50_000], "density": 0.001}, {"op": op, "width": 64}
    scenario = chain(x, layer, HEAD, batch=batch, training=training)
    pipesim.verify(chain(CSR, PRODUCT, training=training))  # loads the modules
    tracemalloc.start()
    assert pipesim.verify(scenario).verdict == "pass"
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < most_weights * 50_000 * 64 * 4
    assert peak_bytes < footprint(pipesim.estimate(scenario).setup).memory_bytes


def test_an_npz_and_a_libsvm_file_feed_their_rows_in_order(tmp_path):
    full = sparse.random_array((8, 30), density=0.1, random_state=0).toarray()
    sparse.save_npz(tmp_path / "x.npz", sparse.csr_array(full))
    lines = [
        f"{(-1) ** index} qid:1 {' '.join(f'{c + 1}:{row[c]}' for c in np.flatnonzero(row))} # note"
        for index, row in enumerate(full)
    ]
    (tmp_path / "x.svm").write_text("\n".join(lines) + "\n\n")
    for name in ("x.npz", "x.svm"):
        scenario = chain({"shape": [30], "file": str(tmp_path / name)}, PRODUCT)
        parity = pipesim.verify(scenario)
        assert np.allclose(parity.outputs["l0"], full @ parity.weights["l0.weight"])
    trained = pipesim.estimate(with_keys(scenario, training=SGD))
    assert list(fed(trained)["target"]) == [1, 0] * 4


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"indices": [0, 30]}, "index 30, outside 0 to 29"),
        ({"indices": [0, -1]}, "index -1"),
        ({"indices": [0.5, 1]}, "not a vector of integers"),
        ({"indptr": [0, 2, 1, *[2] * 6]}, "decreases at row 1"),
        ({"indptr": [0, *[3] * 8]}, "must run from 0 to the number of indices"),
        ({"data": [1.0]}, "not a number for each index"),
        ({"data": [1, np.nan]}, "not finite"),
        ({"shape": [8, 31]}, r"has shape \[8, 31\]"),
        ({"format": b"csc"}, "tocsr"),
    ],
)
def test_a_malformed_npz_is_refused(tmp_path, changes, complaint):
    arrays = {"data": [1.0, 2], "indices": [0, 1], "indptr": [0, *[2] * 8]} | changes
    np.savez(tmp_path / "x.npz", **arrays)
    with pytest.raises(ScenarioError, match=complaint) as caught:
        pipesim.estimate(chain({"shape": [30], "file": str(tmp_path / "x.npz")}, PRODUCT))
    assert caught.value.key == "model.inputs.x.file"


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b"1 31:1", "line 2 .* index 31 is outside 1 to 30"),
        (b"1 0:1", "first_index: 0"),
        (b"1 3", "line 2"),
        (b"\xff\x00", "line 2"),
        (b"7 3:1", "labels holds the index 7"),
        (b"0.5 3:1", "labels holds float64"),
    ],
)
def test_a_malformed_libsvm_file_is_refused(tmp_path, line, complaint):
    (tmp_path / "x.svm").write_bytes(b"\n".join([b"1 1:1", line] * 4))
    with pytest.raises(ScenarioError, match=complaint):
        pipesim.estimate(
            chain({"shape": [30], "file": str(tmp_path / "x.svm")}, PRODUCT, training=SGD)
        )


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        ((CSR, {"op": "relu"}), "relu cannot read 'x'"),
        ((DENSE, HIDDEN, {"op": "to_csr"}), "Add a `to_dense` layer"),
        ((DENSE, {"op": "embedding_bag", "width": 3}), "needs a sparse input"),
        ((CSR, PRODUCT | {"storage": "csr", "density": 0.5}), "`storage: row_sparse`"),
        ((CSR | {"lookups": 3}, PRODUCT), "Keep one"),
        ((CSR | {"density": 0.05, "distribution": "powerlaw"}, PRODUCT), "two non-zeros a row"),
        ((DENSE | {"file": "missing.svm"}, PRODUCT), "cannot read"),
    ],
)
def test_what_cannot_be_sparse_is_refused(model, complaint):
    with pytest.raises(ScenarioError, match=complaint):
        pipesim.estimate(chain(*model))


def test_the_bundled_wide_and_deep_model_passes_and_is_uneven():
    run = pipesim.run(
        "sparse_wide_deep",
    )
    assert run.ok
    backward_s = run.estimate.setup.layout.costs.stage_times(0, 0).backward_s
    assert backward_s[1] > 2 * backward_s[2:].max()


def test_batch_norm_in_training_is_an_inherent_difference_with_a_size():
    scenario = chain(DENSE, HIDDEN, {"op": "batch_norm"}, HEAD)
    assert pipesim.verify(scenario).verdict == "pass"
    assert (
        pipesim.verify(with_keys(scenario, training=SGD, batch__batches_per_step=1)).verdict
        == "pass"
    )
    small, large = (
        pipesim.verify(with_keys(scenario, training=SGD, batch__micro_batch_size=size))
        for size in (2, 64)
    )
    assert small.cause == large.cause == "batch-norm-per-micro-batch"
    assert small.first_divergence.relative_error > 3 * large.first_divergence.relative_error > 0.1
    with pytest.raises(ScenarioError, match="single value"):
        pipesim.verify(with_keys(scenario, training=SGD, batch__micro_batch_size=1))
