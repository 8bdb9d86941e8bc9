"""What users' modules return and do, beyond a stack of blocks that gives logits."""

import random

import numpy as np
import pytest

import pipesim
from pipesim import ScenarioError

pytestmark = pytest.mark.torch

ROWS = {"x": {"shape": [4, 16]}}


def two_layers(kit, forward):
    """`forward` gets the module and the first layer's result."""

    class Net(kit.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = kit.nn.Linear(16, 16), kit.nn.Linear(16, 5)

        def forward(self, x):
            return forward(self, self.first(x).tanh())

    kit.torch.manual_seed(0)
    return Net()


@pytest.mark.parametrize("seq", [2, 4])
@pytest.mark.parametrize("arrange", [lambda y: y.transpose(0, 1), lambda y: y.flatten(0, 1)])
def test_logits_meet_their_targets_wherever_the_batch_axis_is(kit, tmp_path, arrange, seq):
    x = np.random.default_rng(0).standard_normal((24, seq, 16), np.float32)
    data = {"x": x} | kit.token_rows("target", seq=seq, vocab=5)
    losses, _ = kit.train(two_layers(kit, lambda net, y: net.second(y)), data, 3, 8, 0.1)
    module = two_layers(kit, lambda net, y: arrange(net.second(y)))
    inputs = {"x": {"shape": [seq, 16]}}
    parity = pipesim.verify(kit.scenario(module, inputs, batch=kit.saved(tmp_path, data)))
    assert parity.verdict == "pass"
    np.testing.assert_allclose(parity.losses, losses, rtol=1e-5)


@pytest.mark.parametrize(
    ("result", "keys", "message"),
    [
        (lambda y: y.mean(0), {}, "no axis of samples"),
        (lambda y: y.argmax(-1), {}, "holds integers"),
        (lambda y: y, {"training.loss.output": "first"}, "no output of the module"),
    ],
)
def test_what_cannot_be_scored(kit, result, keys, message):
    module = two_layers(kit, lambda net, y: result(net.second(y)))
    with pytest.raises(ScenarioError, match=message):
        pipesim.estimate(pipesim.load(kit.scenario(module, ROWS), keys))


@pytest.mark.parametrize("keepdim", [False, True])
def test_one_number_for_each_sample_is_a_regression(kit, keepdim):
    module = two_layers(kit, lambda net, y: net.second(y).sum(-1, keepdim))
    scenario = kit.scenario(module, kit.FEATURES)
    assert pipesim.verify(scenario).verdict == "pass"
    with pytest.raises(ScenarioError, match="squared_error"):
        pipesim.estimate(pipesim.load(scenario, {"training.loss": "cross_entropy"}))


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (lambda y: y.square().mean(), None),
        (lambda y: y.square().sum(), "gradient-scaled"),
        (lambda y: (y @ y.T).log_softmax(1).diagonal().mean(), "samples-interact"),
        (lambda y: y - y.mean(0), "samples-interact"),
    ],
)
def test_a_difference_from_the_whole_batch_has_its_own_cause(kit, result, cause):
    module = two_layers(kit, lambda net, y: result(net.second(y)))
    assert pipesim.verify(kit.scenario(module, kit.FEATURES)).cause == cause


def test_samples_that_interact_catch_no_planted_fault(kit):
    module = two_layers(kit, lambda net, y: net.second(y - y.mean(0)))
    result = pipesim.verify(kit.scenario(module, kit.FEATURES), strength=True)
    caught = {each.switch: each.caught for each in result.strength}
    assert result.cause == "samples-interact"
    assert caught["loss_scaling: none"]
    assert not caught["recompute_rng: fresh"]  # it has no dropout


@pytest.mark.parametrize("place", ["an activation", "second", "second.weight"])
def test_a_backward_hook_may_look_but_not_change(kit, place):
    def scenario(hook):
        def forward(net, y):
            if place == "an activation" and kit.torch.is_grad_enabled():
                y.register_hook(hook)
            return net.second(y)

        module = two_layers(kit, forward)
        if place == "second":
            module.second.register_full_backward_hook(lambda _, into, __: (hook(into[0]),))
        elif place == "second.weight":
            module.second.weight.register_hook(hook)
        return kit.scenario(module, kit.FEATURES)

    assert pipesim.verify(scenario(lambda gradient: gradient)).verdict == "pass"
    with pytest.raises(ScenarioError, match=f"hook on {place} changes"):
        pipesim.verify(scenario(lambda gradient: gradient / 2))


def test_a_distribution_is_sampled(kit):
    normal = kit.torch.distributions.Normal
    module = two_layers(kit, lambda net, y: net.second(normal(y, y.exp()).rsample()))
    assert pipesim.verify(kit.scenario(module, kit.FEATURES)).verdict == "pass"
    with pytest.raises(ValueError, match="scale"):
        normal(0.0, -1.0)


def test_a_module_may_keep_activations_of_an_earlier_call(kit):
    module = two_layers(kit, lambda net, y: net.kept["maps"].append(y) or net.second(y))
    module.kept = {"maps": []}
    module(kit.torch.ones(1, 16))
    assert pipesim.verify(kit.scenario(module, kit.FEATURES)).verdict == "pass"
    assert len(module.kept["maps"]) == 1


def test_bags_and_one_hot_bound_their_indices(kit):
    class Counting(kit.nn.EmbeddingBag):
        def forward(self, bag, kind):
            return super().forward(bag) + kit.F.one_hot(kind, 4)

    inputs = {"bag": {"shape": [3], "dtype": "int"}, "kind": {"shape": [], "dtype": "int"}}
    outcome = pipesim.run(kit.scenario(Counting(9, 4), inputs, 1))
    assert outcome.parity.verdict == "pass"
    assert [outcome.estimate.setup.graph.inputs[name].high for name in inputs] == [9, 4]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused(kit):
    module = kit.torch.jit.script(kit.nn.Sequential(kit.nn.Linear(16, 4)))
    with pytest.raises(ScenarioError, match="TorchScript"):
        pipesim.estimate(kit.scenario(module, {"input": {"shape": [16]}}, 1))


@pytest.mark.parametrize("is_constant", [False, True])
def test_weights_are_written_under_a_mask(kit, is_constant):
    def forward(net, y):
        y = y.clone()
        if is_constant:
            y[:, kit.torch.arange(4) % 2 == 0] = net.first.weight[:2]
        else:
            y[y[..., 0] > 0] = net.first.bias
        return net.second(y)

    assert pipesim.verify(kit.scenario(two_layers(kit, forward), ROWS)).verdict == "pass"


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_draws_of_python_and_numpy_are_fixed_and_given_back(kit, draw):
    module = two_layers(kit, lambda net, y: net.second(y * draw()))
    random.seed(1), np.random.seed(1)
    wanted = draw()
    random.seed(1), np.random.seed(1)
    parity = pipesim.verify(kit.scenario(module, kit.FEATURES))
    assert parity.verdict == "pass"
    assert any("single draw" in each for each in parity.warnings)
    assert draw() == wanted


def test_an_operator_without_a_derivative_is_named(kit):
    module = two_layers(kit, lambda net, y: net.second(kit.torch.special.zeta(y + 3, 2.0)))
    with pytest.raises(ScenarioError, match="zeta"):
        pipesim.estimate(kit.scenario(module, kit.FEATURES))


def test_a_ctc_loss_and_random_slopes(kit):
    def forward(net, y):
        log_probs = net.second(kit.F.rrelu(y, training=True)).log_softmax(-1).transpose(0, 1)
        labels = kit.torch.tensor([[1, 2]] * len(y))
        return kit.F.ctc_loss(log_probs, labels, [4] * len(y), [2] * len(y))

    assert pipesim.verify(kit.scenario(two_layers(kit, forward), ROWS)).verdict == "pass"


@pytest.mark.parametrize("trains", [True, False])
def test_a_padding_mask_is_boolean(kit, tmp_path, trains):
    layer = kit.nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True)
    module = kit.nn.TransformerEncoder(layer, 2)
    inputs = {"src": ROWS["x"], "src_key_padding_mask": {"shape": [4], "dtype": "bool"}}
    data = {
        "src": np.random.default_rng(0).standard_normal((24, 4, 16), np.float32),
        "src_key_padding_mask": np.arange(4) > np.arange(24)[:, None] % 4,
    } | (kit.token_rows("target", seq=4, vocab=16) if trains else {})
    parity = pipesim.verify(
        kit.scenario(module, inputs, 2, trains, batch=kit.saved(tmp_path, data))
    )
    assert parity.verdict == "pass", parity.message
    if trains:
        np.testing.assert_allclose(parity.losses, kit.train(module, data, 3, 8, 0.1)[0], rtol=1e-5)
    assert pipesim.verify(kit.scenario(module, inputs, 2, trains)).verdict == "pass"


def test_explicit_layers_take_no_mask(kit):
    model = {
        "inputs": {"x": {"shape": [4], "dtype": "bool"}},
        "layers": [{"name": "a", "op": "relu"}],
    }
    with pytest.raises(ScenarioError, match="only a traced module"):
        pipesim.load(kit.scenario(None) | {"model": model})


def test_one_samples_squeezed_result_is_not_taken_for_a_loss(kit):
    def verified(forward):
        scenario = kit.scenario(two_layers(kit, forward), ROWS, 2, True)
        return pipesim.verify(pipesim.load(scenario, {"batch.micro_batch_size": 1}))

    with pytest.raises(ScenarioError, match="squeeze"):
        verified(lambda net, x: net.second(x).mean((1, 2)).squeeze())
    assert verified(lambda net, x: net.second(x).square().mean())
