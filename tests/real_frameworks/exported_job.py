"""On one rank: an exported module's Job, given a model as a user would build it."""

import sys
from functools import partial

import torch
import transformers
from real_frameworks.oracle import STEPS, distance_and_size
from torch import nn

from pipesim.model.families import FAMILIES


def train_in_torch(case):
    plan = module_of(case)
    job = plan["Job"](build_model(case.model, case.before))
    train(job, plan, case)
    return compared(plan, case, nn.ModuleList(job.stages.values()), whole_tensor)


def train_in_deepspeed(case):
    import deepspeed

    plan = module_of(case)
    without_compilers(plan)
    job = plan["Job"](build_model(case.model, case.before))
    train(job, plan, case)
    with deepspeed.zero.GatheredParameters(list(job.engine.module.parameters())):
        return compared(plan, case, job.engine.module, torch.detach)


def without_compilers(plan):
    """DeepSpeed would build C++ for its shared-memory collectives and its fused Adam."""
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    optimizer = plan["CONFIG"].get("optimizer", {})
    if optimizer.get("type") == "AdamW":
        optimizer["params"]["torch_adam"] = True


def module_of(case):
    plan = {}
    exec(compile(case.text, "planned.py", "exec"), plan)
    return plan


def train(job, plan, case):
    for step in range(STEPS):
        batch = case.batch(step, job.replica, plan["REPLICAS"])
        inputs = [torch.tensor(batch[name]) for name in plan["INPUTS"]]
        job.step(*inputs, target=torch.tensor(batch["target"]))


def whole_tensor(weight):
    return weight.detach().full_tensor() if hasattr(weight, "full_tensor") else weight.detach()


def compared(plan, case, trained, value_of):
    """The expected weights are sharded as the trained ones were."""
    before, predicted = (
        weights_by_layer(plan, nn.ModuleList(plan["layers_of"](build_model(case.model, each))))
        for each in (case.before, case.predicted)
    )
    return {
        name: distance_and_size(value_of(weight), before[name].detach(), predicted[name].detach())
        for name, weight in weights_by_layer(plan, trained).items()
    }


def weights_by_layer(plan, module):
    layers = [each for each in module.modules() if isinstance(each, plan["Layer"])]
    return {
        f"{layer.name}: {name}": weight
        for layer in layers
        for name, weight in layer.named_parameters()
    }


def build_model(model, weights):
    weights = {name: torch.tensor(each, dtype=torch.float32) for name, each in weights.items()}
    return from_layers(model, weights) if isinstance(model, list) else pretrained(model, weights)


def pretrained(sizes, weights):
    model = _empty_transformer(sizes)
    if sizes.distinct_blocks:
        blocks = model.base_model.layers
        for index in range(sizes.layers):
            blocks[index] = blocks[index % sizes.distinct_blocks]
    parameters = dict(model.named_parameters(remove_duplicate=False))
    family, parts = FAMILIES[sizes.family], {}
    for name, value in weights.items():
        value = value.t() if family.is_transposed(name) else value
        parts.setdefault(family.parameter_name(name), []).append(value)
    for theirs, values in parts.items():
        parameters[theirs].data.copy_(torch.cat(values))
    return model


def _empty_transformer(sizes):
    keys = {
        "num_hidden_layers": sizes.layers,
        "hidden_size": sizes.hidden,
        "num_attention_heads": sizes.heads,
        "vocab_size": sizes.vocab,
        "max_position_embeddings": sizes.positions,
        "tie_word_embeddings": sizes.tied,
        "pad_token_id": sizes.padding_index,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if sizes.family == "gpt2":
        keys |= dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), 0.0)
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**keys))
    keys["intermediate_size"] = sizes.ffn
    if sizes.family == "bert":
        keys |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        return transformers.BertForMaskedLM(transformers.BertConfig(**keys))
    keys |= {"head_dim": sizes.head_width, "sliding_window": sizes.window}
    if sizes.family == "gemma3_text":
        keys |= {"query_pre_attn_scalar": sizes.head_width, "sliding_window_pattern": 2}
    config = transformers.AutoConfig.for_model(
        sizes.family, num_key_value_heads=sizes.kv_heads, **keys
    )
    return transformers.AutoModelForCausalLM.from_config(config)


class Operator(nn.Module):
    def __init__(self, function, weight=None, bias=None):
        super().__init__()
        self.function, self.weight, self.bias = function, weight, bias

    def forward(self, *inputs):
        return self.function(*inputs, *self.parameters())


def from_layers(layers, weights):
    functions = {"embedding": nn.functional.embedding, "linear": nn.functional.linear}
    functions |= {"add": torch.add, "sigmoid": torch.sigmoid}
    weights = {name: nn.Parameter(value) for name, value in weights.items()}
    return nn.ModuleDict(
        {
            each.name: Operator(
                functions[each.op],
                weights.get(each.weight or f"{each.name}.weight"),
                weights.get(f"{each.name}.bias"),
            )
            for each in layers
        }
    )


def train_in_layer_specs(case):
    """With LayerSpecs and a loop of the user's own, in place of the Job."""
    import deepspeed
    from deepspeed.pipe import LayerSpec, TiedLayerSpec

    plan = module_of(case)
    without_compilers(plan)
    model = build_model(case.model, case.before)
    (key, tied), specs = *plan["TIED"].items(), []
    for name, module in model.items():
        weights = (module.function, module.weight, module.bias)
        if name in tied:
            forward = partial(_with_tied_weight, module.function)
            specs.append(TiedLayerSpec(key, Operator, *weights, forward_fn=forward))
        else:
            specs.append(LayerSpec(Operator, *weights))
    module = plan["PlannedModule"](specs, loss_fn=_mean_cross_entropy, **plan["MODULE"])
    trained = [each for each in module.parameters() if each.requires_grad]
    engine, *_ = deepspeed.initialize(model=module, model_parameters=trained, config=plan["CONFIG"])
    for step in range(STEPS):
        batch = case.batch(step, 0, 1)
        parts = (torch.tensor(batch[name]).split(plan["MICRO_BATCH_SIZE"]) for name in batch)
        engine.train_batch(zip(*parts, strict=True))
    names = {weight: name for name, weight in model.named_parameters()}
    before, predicted = (build_model(case.model, each) for each in (case.before, case.predicted))
    return {
        names[each]: distance_and_size(
            each.detach(), *(m.get_parameter(names[each]).detach() for m in (before, predicted))
        )
        for each in module.parameters()
    }


def _with_tied_weight(function, module, x):
    return function(x, module.weight)


def _mean_cross_entropy(logits, target):
    return nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten())


def infer(case, inputs):
    plan = module_of(case)
    if "CONFIG" in plan:
        without_compilers(plan)
    model, tokens = build_model(case.model, case.before), torch.tensor(inputs)
    wanted = model(tokens).logits.detach()
    found = plan["Job"](model).infer(tokens)
    return None if found is None else float((found - wanted).norm() / wanted.norm())
