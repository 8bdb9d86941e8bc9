"""Every decoder family, saved by transformers and trained beside it."""

import copy

import numpy as np
import pytest
from family_kit import DECODERS, SEQ, TINY, VOCAB
from scenario_kit import tiny_lm, with_keys

import pipesim
from pipesim.model.families import FAMILIES

pytestmark = pytest.mark.torch
STEPS, LR = 3, 0.1
ROWS = np.random.default_rng(0).integers(VOCAB, size=(STEPS * 8, SEQ + 1))


def perturbed(model):
    """Otherwise biases, sinks and a router's correction would be zero, and norms alike."""
    import torch

    corrections = [each for name, each in model.named_buffers() if "correction" in name]
    with torch.no_grad():
        for each in (*model.parameters(), *corrections):
            each += 0.1 * torch.randn_like(each)
    return model.eval()


def config_of(family, **keys):
    from transformers import AutoConfig

    return AutoConfig.for_model(family, **copy.deepcopy(TINY[family] | keys))


def random_model(family, **keys):
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    return perturbed(AutoModelForCausalLM.from_config(config_of(family, **keys)))


def losses_in_torch(model):
    import torch

    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], LR)
    losses = []
    for batch in torch.from_numpy(ROWS).chunk(STEPS):
        optimizer.zero_grad()
        logits = model(input_ids=batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def unsharded(folder):
    np.save(folder / "rows.npy", ROWS)
    return tiny_lm(
        model={"huggingface": str(folder), "weights": "pretrained", "dropout": 0},
        batch={"micro_batch_size": 2, "global_size": 8, "seq": SEQ, "data": folder / "rows.npy"},
        parallel={"pipeline": 1},
        training={"optimizer": "sgd", "lr": LR, "steps": STEPS},
    )


def on_every_axis(scenario, family):
    degrees = {"pipeline": 2, "tensor": 2, "sequence": True, "context": 2, "data": 2}
    experts = {"expert": 2} if "experts" in FAMILIES[family].defaults else {}
    return with_keys(scenario, parallel=degrees | experts)


def check(scenario, parameters, losses):
    run = pipesim.run(scenario)
    assert run.estimate.parameters == parameters
    assert run.parity.verdict == "pass", run.parity.message
    assert run.parity.losses == pytest.approx(losses, abs=1e-4)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", DECODERS)
def test_it_trains_as_in_transformers(tmp_path, family, tied):
    """Tied, in the layout that the hub has. Untied, in the one that transformers has in memory."""
    model = random_model(family, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path, save_original_format=tied)
    wanted = model.num_parameters(), losses_in_torch(model)
    check(unsharded(tmp_path), *wanted)
    check(on_every_axis(unsharded(tmp_path), family), *wanted)


def with_adapters(model, targets, rank, scale):
    """Freezes the model and adds LoRA to it. Gives the adapters, under PEFT's names."""
    from torch import nn

    model.requires_grad_(False)
    adapters = {}
    for name, module in list(model.named_modules()):
        is_chosen = name.endswith(tuple(targets)) if targets else ".layers." in name
        if type(module) is nn.Linear and is_chosen:
            a = module.lora_A = nn.Linear(module.in_features, rank, bias=False)
            b = module.lora_B = nn.Linear(rank, module.out_features, bias=False)
            module.register_forward_hook(lambda _, x, y, a=a, b=b: y + scale * b(a(*x)))
            adapters[f"base_model.model.{name}.lora_A.weight"] = a.weight.detach()
            adapters[f"base_model.model.{name}.lora_B.weight"] = b.weight.detach()
    return adapters


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3", ["q_proj", "v_proj", "down_proj", "lm_head"]),
        *((family, None) for family in ("phi3", "gpt_neox", "olmo2", "qwen2_moe", "deepseek_v3")),
    ],
)
def test_lora_trains_as_a_plain_one_does(tmp_path, family, targets):
    from safetensors.torch import load_file, save_file

    model = random_model(family, tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | with_adapters(model, targets, rank=3, scale=2), file)
    wanted = model.num_parameters(), losses_in_torch(model)
    scenario = with_keys(
        unsharded(tmp_path), model__lora={"rank": 3, "alpha": 6, "targets": targets}
    )
    check(scenario, *wanted)
    check(on_every_axis(scenario, family), *wanted)
    check(with_keys(scenario, parallel__tensor=2), *wanted)


@pytest.mark.parametrize(("family", "target"), [("mixtral", "w2"), ("deepseek_v3", "down_proj")])
def test_each_expert_trains_adapters_of_its_own(tmp_path, family, target):
    import torch
    from safetensors.torch import load_file, save_file

    class Adapted(torch.nn.Module):
        def __init__(self, experts, out_width, in_width):
            super().__init__()
            self.A = torch.nn.Parameter(torch.randn(experts, 2, in_width))
            self.B = torch.nn.Parameter(torch.randn(experts, out_width, 2) / 4)

        def forward(self, weight):
            return weight + 3 * self.B @ self.A

    model = random_model(family)
    model.save_pretrained(tmp_path)
    adapters = with_adapters(model, [target], rank=2, scale=3)
    for path, module in list(model.named_modules()):
        if path.endswith(".experts"):
            adapted = Adapted(*module.down_proj.shape)
            torch.nn.utils.parametrize.register_parametrization(module, "down_proj", adapted)
            adapters |= {
                f"base_model.model.{path}.{expert}.{target}.lora_{x}.weight": own.detach().clone()
                for x, stacked in adapted.named_parameters()
                for expert, own in enumerate(stacked)
            }
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | adapters, file)
    wanted = model.num_parameters(), losses_in_torch(model)
    lora = {"rank": 2, "alpha": 6, "targets": [target]}
    scenario = with_keys(unsharded(tmp_path), model__lora=lora)
    check(scenario, *wanted)
    check(with_keys(on_every_axis(scenario, family), parallel__expert_tensor=2), *wanted)


@pytest.mark.parametrize("as_on_the_hub", [True, False])
def test_a_multimodal_checkpoint_gives_its_text_model(tmp_path, as_on_the_hub):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    text = config_of("gemma3_text", final_logit_softcapping=None)
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    model = perturbed(Gemma3ForConditionalGeneration(config))
    model.save_pretrained(tmp_path, save_original_format=as_on_the_hub)
    wanted = model.model.language_model.num_parameters(), losses_in_torch(model)
    check(unsharded(tmp_path), *wanted)
    assert "text model" in pipesim.estimate(unsharded(tmp_path)).warnings[0]


def test_block_formats_are_read_as_transformers_reads_them(tmp_path):
    import torch
    from safetensors.torch import save_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    from pipesim.model.importers.quantization import DequantizedTensors
    from pipesim.ops.tensor_files import TensorFile

    torch.manual_seed(0)
    blocks = torch.randint(256, (2, 3, 2, 16), dtype=torch.uint8)
    exponents = torch.randint(120, 130, (2, 3, 2), dtype=torch.uint8)
    values, scales = torch.randn(576, 256).to(torch.float8_e4m3fn), torch.rand(5, 2)
    stored = {"a_blocks": blocks, "a_scales": exponents, "b": values, "b_scale_inv": scales}
    save_file(stored, tmp_path / "model.safetensors")
    tensors = DequantizedTensors([TensorFile(tmp_path / "model.safetensors")])
    unpacked = convert_moe_packed_tensors(blocks, exponents, dtype=torch.float32)
    assert np.array_equal(tensors.read("a"), unpacked.numpy())
    by_block = torch.kron(scales, torch.ones(128, 128))[:576]
    assert np.array_equal(tensors.read("b"), (values.float() * by_block).numpy())
