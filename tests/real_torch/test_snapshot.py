"""`pipesim.torch`."""

import pytest

import pipesim

pytestmark = pytest.mark.torch


@pytest.fixture
def model():
    import torch
    from torch import nn

    torch.manual_seed(0)
    blocks = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    blocks[1].weight = blocks[0].weight
    model = nn.Sequential()
    for name, part in {"wte": nn.Embedding(11, 8), "h": blocks, "head": nn.Linear(8, 11)}.items():
        model.add_module(name, part)
    model.head.weight = model.wte.weight
    model(torch.arange(11)).square().mean().backward()
    return model


def splits():
    from torch.distributed.pipelining import SplitPoint

    yield {"wte": 0, "h": 0, "h.2": 1, "head": 1}
    yield [["wte", "h.0", "h.1"], ["h.2", "head"]]
    yield ["h.2"]
    yield {"h.2": SplitPoint.BEGINNING}
    yield {"h.1": SplitPoint.END}


def test_find_ties_says_which_cross_ranks(model):
    from pipesim.torch import Tie, find_ties

    for split in splits():
        assert find_ties(model, split) == [
            Tie(["wte.weight", "head.weight"], [0, 1], True),
            Tie(["h.0.weight", "h.1.weight"], [0, 0], False),
        ]
    with pytest.raises(pipesim.ScenarioError, match=r"no submodule 'haed'. Did you mean 'head'"):
        find_ties(model, ["haed"])


def test_snapshots_are_what_compare_reads(model, tmp_path):
    from pipesim.torch import snapshot

    reference, first, last = (tmp_path / f"{name}.safetensors" for name in ("ref", "r0", "r1"))
    snapshot(model, reference)
    snapshot({"wte": model.wte, "h": model.h}, first)
    snapshot({"head": model.head}, last)
    assert pipesim.compare([first, last], reference=reference).verdict == "pass"

    model.wte.weight.grad /= 2
    snapshot({"wte": model.wte, "h": model.h}, first)
    snapshot({"head": model.head}, last)
    assert pipesim.compare([first, last], reference=reference).cause == "tie-gradient-averaged"


def test_stages_with_clashing_names_are_refused(model, tmp_path):
    from pipesim.torch import snapshot

    with pytest.raises(pipesim.ScenarioError, match="different parameters called 'weight'"):
        snapshot([model.h[0], model.h[2]], tmp_path / "rank.safetensors")
    assert not list(tmp_path.iterdir())


def test_bad_arguments_are_refused_in_words(model, tmp_path):
    from pipesim.torch import find_ties, snapshot

    for split in (2, [0, 0, 1], "head"):
        with pytest.raises(pipesim.ScenarioError, match=r"split: found .* takes a dict"):
            find_ties(model, split)
    for name, named in (("rank0.npz", r"\.safetensors"), ("absent/rank0", "cannot write")):
        with pytest.raises(pipesim.ScenarioError, match=named):
            snapshot(model, tmp_path / name)
