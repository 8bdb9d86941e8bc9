"""The inputs of features.py.

Each writes its files in the current folder, at a scale of 1 or 10, and gives the command's
arguments and the Python statement that does the same.
"""

import json
import runpy
import shlex
import sys
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import pipesim

ROOT = Path(__file__).resolve().parents[1]
ADAMW, BF16 = {"optimizer": "adamw"}, {"dtype": "bf16"}
NET = """
import sys, torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(500, 96), nn.Linear(96, 500)
        block = lambda: nn.TransformerEncoderLayer(96, 6, 192, 0.0, batch_first=True)
        self.blocks = nn.Sequential(*(block() for _ in range({blocks})))

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))
"""
TRAINING_LOOP = """
torch.manual_seed(0)
net, parts = Net(), 2 if sys.argv[1:] else 1
optimizer = torch.optim.AdamW(net.parameters())
for batch in torch.randint(500, (100, 4, 25)):
    optimizer.zero_grad()
    for rows in batch.chunk(parts):
        (nn.functional.cross_entropy(net(rows[:, :-1]).mT, rows[:, 1:]) / parts).backward()
    optimizer.step()
"""


def scenario(model, devices=4, micro_batches=8, **sections):
    batch = {"micro_batch_size": 2, "batches_per_step": micro_batches, "seq": 48}
    written = {"model": model, "batch": batch, "hardware": {"device": "h200"}}
    written |= {"parallel": {"pipeline": devices}} | sections
    Path("s.yaml").write_text(json.dumps(written, indent=1))


def qwen(layers, hidden=96, vocab=700):
    sizes = {"layers": layers, "hidden": hidden, "heads": 6, "kv_heads": 2, "vocab": vocab}
    return {"transformer": {"family": "qwen2", "tied": True} | sizes}


def plain(command):
    return [command, "s.yaml"], f"pipesim.{command}('s.yaml')"


def experts(command, scale):
    sizes = {"model_type": "qwen3_moe", "num_hidden_layers": 12 * scale, "num_experts": 96}
    parallel = {"pipeline": 3, "data": 16, "expert": 8, "zero": 1}
    scenario({"huggingface": sizes}, micro_batches=6 * scale, parallel=parallel, training=ADAMW)
    return plain(command)


def context(command, scale):
    batch = {"batches_per_step": 4 * scale, "seq": 24_576 * scale}
    parallel = {"pipeline": 2, "context": 4 * scale, "tensor": 2}
    scenario(qwen(28, 3072) | BF16, batch=batch, parallel=parallel, training=ADAMW)
    return plain(command)


def fp8(scale):
    model = qwen(44 * scale, 6144) | BF16 | {"matmul_dtype": "fp8"}
    scenario(model, training=ADAMW, runtime={"fp8_recipe": "blockwise"})
    return plain("estimate")


def traced(command, scale):
    Path("net.py").write_text(NET.format(blocks=6 * scale))
    scenario(
        {"inputs": {"tokens": {"shape": [24], "dtype": "int"}}},
        batch={"micro_batch_size": 2, "batches_per_step": 4},
        parallel={"pipeline": 3},
        training={"optimizer": "sgd"},
    )
    net = "runpy.run_path('net.py')['Net']()"
    statement = f"pipesim.{command}(pipesim.load('s.yaml', {{'model.module': {net}}}))"
    return [command, "s.yaml", "--module", "net:Net"], statement


def explicit_layers(scale):
    layers = [{"name": f"fc{n}", "op": "linear", "width": 48} for n in range(60 * scale)]
    scenario({"inputs": {"x": {"shape": [48]}}, "layers": layers})
    return plain("estimate")


def loading(scale):
    return explicit_layers(scale)[0], "pipesim.load('s.yaml')"


def transformer(scale):
    scenario(qwen(44 * scale, 6144), training={"recompute": "selective"})
    return plain("estimate")


def huggingface(scale):
    config = {"model_type": "gpt2", "n_layer": 28 * scale, "n_embd": 1536}
    Path("config.json").write_text(json.dumps(config))
    scenario({"huggingface": "config.json"}, training={"lr": 1e-4})
    return plain("estimate")


def recsys(scale):
    sizes = {"dense_features": 64, "bottom": [256], "tables": [5000] * 36 * scale, "top": [256]}
    scenario(
        {"recsys": sizes | {"width": 32}}, batch={"micro_batch_size": 16, "batches_per_step": 4}
    )
    return plain("run")


def sparse_input(optimizer, scale):
    inputs = {"x": {"shape": [300_000 * scale], "density": 0.002}}
    layers = [{"name": "a", "op": "matmul", "width": 8}, {"name": "b", "op": "linear", "width": 4}]
    scenario({"inputs": inputs, "layers": layers}, 2, training={"optimizer": optimizer})
    return plain("run")


def onnx_graph(scale):
    import onnx
    from onnx import helper, numpy_helper

    generator, nodes, weights, count = np.random.default_rng(0), [], [], 40 * scale
    for n in range(count):
        values = generator.normal(0, 0.125, (64, 64)).astype("f4")
        weights.append(numpy_helper.from_array(values, f"w{n}"))
        nodes.append(helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"y{n}"]))
        nodes.append(helper.make_node("Tanh", [f"y{n}"], [f"x{n + 1}"]))
    ends = [[helper.make_tensor_value_info(f"x{n}", 1, ["batch", 64])] for n in (0, count)]
    onnx.save(helper.make_model(helper.make_graph(nodes, "chain", *ends, weights)), "m.onnx")
    scenario({"onnx": "m.onnx"}, batch={"batches_per_step": 8})
    return plain("estimate")


def schedule(name, scale):
    costs = {"forward": "7 ms", "input_grad": "9 ms", "weight_grad": "5 ms", "transfer": "0.3 ms"}
    scenario({"costs": costs}, 12, 180 * scale, pipeline={"schedule": name})
    return plain("estimate")


def schedule_file(scale):
    schedule("zb-v", scale)
    pipesim.export("s.yaml", "torch-csv", "order.csv")
    return schedule("order.csv", scale)


def verify(scale):
    scenario(qwen(4 * scale), training={"clip_grad_norm": 1})
    return plain("verify")


def verify_miniature(scale):
    scenario(qwen(48, 6144), 8, 24 * scale, training={"clip_grad_norm": 1})
    return plain("verify")


def compare(scale):
    generator = np.random.default_rng(0)
    names = [f"{kind}/layer{n}.weight" for n in range(24 * scale) for kind in ("weight", "grad")]
    tensors = {name: generator.standard_normal((384, 384), "f4") for name in names}
    parts = {"whole": names, "rank0": names[:24], "rank1": names[24:]}
    for file, part in parts.items():
        save_file({name: tensors[name] for name in part}, f"{file}.safetensors")
    return comparing()


def compare_shards(scale):
    """Two tensor ranks, whose names are not the reference's."""
    values = np.random.default_rng(0).standard_normal((4 * scale, 2, 384, 384), "f4")
    for file, prefix, rank in (
        ("whole", "h", None),
        ("rank0", "layers", 0),
        ("rank1", "layers", 1),
    ):
        tensors = {}
        for n, k in np.ndindex(values.shape[:2]):
            part = values[n, k] if rank is None else np.split(values[n, k], 2, n % 2)[rank]
            tensors[f"{('weight', 'grad')[k]}/{prefix}.{n}.weight"] = np.ascontiguousarray(part)
        save_file(tensors, f"{file}.safetensors")
    return comparing()


def comparing():
    whole, *ranks = (f"{file}.safetensors" for file in ("whole", "rank0", "rank1"))
    return ["compare", *ranks, "--reference", whole], f"pipesim.compare({ranks}, {whole!r})"


def compare_alone(scale):
    shape = (500 * scale, 24, 24)
    weights = np.random.default_rng(0).standard_normal((2, *shape), "f4")
    ranks = ["rank0.safetensors", "rank1.safetensors"]
    for rank, own in enumerate(weights):
        save_file({f"stage{rank}.w{n}": each for n, each in enumerate(own)}, ranks[rank])
    return ["compare", *ranks], f"pipesim.compare({ranks})"


def training_program(scale):
    Path("train.py").write_text(NET.format(blocks=6 * scale) + TRAINING_LOOP)
    return [sys.executable, "train.py"]


def record(scale):
    program = training_program(scale)
    statement = f"pipesim.record({program}, tempfile.mkdtemp(dir='.'))"
    return ["record", "--output", "recorded", "--", *program], statement


def check(scale):
    reference = training_program(scale)
    program = [*reference, "--micro-batches"]
    arguments = ["check", "--reference", shlex.join(reference), "--", *program]
    return arguments, f"pipesim.check({program}, {reference})"


def cluster_job(scale, parallel=None):
    scenario(
        qwen(24, 3072, 100_000) | BF16,
        batch={"global_size": 48 * scale, "seq": 3072},
        hardware={"device": "h200", "count": 12 * scale, "network": "1600 Gb/s"},
        parallel=parallel or {},
        training=ADAMW,
        runtime={"framework": "megatron"},
    )


def plan(scale):
    cluster_job(scale)
    return ["plan", "s.yaml", "--no-verify"], "pipesim.plan('s.yaml')"


def improve(scale):
    cluster_job(scale, {"pipeline": 6, "tensor": 2, "data": scale})
    return ["plan", "s.yaml", "--improve", "--no-verify"], "pipesim.plan('s.yaml', improve=True)"


def export(target, scale):
    scenario(qwen(44 * scale, 768) | BF16, 4, 8 * scale, training=ADAMW)
    return ["export", "s.yaml", "--to", target], f"pipesim.export('s.yaml', {target!r})"


def serving(command, layers, hidden, scale, **sections):
    load = {"prompt_tokens": 700, "output_tokens": 150, "length_spread": 0.3, "concurrency": 48}
    written = {"model": qwen(layers, hidden) | BF16, "serving": load | {"requests": 120 * scale}}
    written |= {"hardware": {"device": "h200", "count": 4}, "runtime": {"framework": "vllm"}}
    Path("s.yaml").write_text(json.dumps(written | sections))
    return plain(command)


def serving_parity(scale):
    return serving("verify", 8 * scale, 6144, scale, parallel={"pipeline": 4})


def sweep(scale):
    grid = {"batch.seq": [64 * n for n in range(1, 1 + 10 * scale)], "parallel.pipeline": [2, 3, 6]}
    scenario(qwen(30, 3072), training={"lr": 1e-4}, sweep=grid)
    return plain("sweep")


def calibrate(scale):
    header, *rows = next(ROOT.rglob("h100_kernels.csv")).read_text().splitlines()
    Path("t.csv").write_text("\n".join([header, *rows * scale]))
    return ["calibrate", "t.csv", "-o", "a.yaml"], "pipesim.calibrate('t.csv')"


def calibrate_on_runs(scale):
    """Each took a tenth longer than its estimate."""
    runs = [f"run{n}.yaml" for n in range(3 * scale)]
    for n, name in enumerate(runs):
        batch = {"micro_batch_size": 1 + n % 3, "batches_per_step": 8, "seq": 1024 + 128 * n}
        job = partial(scenario, qwen(24, 3072) | BF16, batch=batch, training=ADAMW)
        job()
        job(measured={"step_time_s": 1.1 * pipesim.estimate("s.yaml").step_time_s})
        Path("s.yaml").rename(name)
    return ["calibrate", *runs, "-o", "a.yaml"], f"pipesim.calibrate(runs={runs})"


def output(option, name, scale):
    schedule("interleaved-1f1b", scale)
    statement = f"pipesim.run('s.yaml').save_{option}({name!r})"
    return ["run", "s.yaml", f"--{option}", name], statement


def importing(name, text):
    Path(name).write_text(text)
    return ["import", name], f"pipesim.import_job({name!r})"


def import_script(scale):
    lines = (f'[ $((n % 2)) = 0 ] && DATA_{n}="$ROOT/shard-{n}"\n' for n in range(300 * scale))
    script = (ROOT / "tests/importing/jobs/llama.slurm").read_text()
    return importing("train.sh", script.replace("PP=4\n", "PP=4\n" + "".join(lines)))


def import_log(scale):
    sizes = {"num_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "seq_length": 2048}
    sizes |= {"max_position_embeddings": 2048, "vocab_size": 32000, "micro_batch_size": 1}
    sizes |= {"global_batch_size": 64, "world_size": 8, "pipeline_model_parallel_size": 8}
    lines = ["--- arguments ---", *(f"  {name} ... {size}" for name, size in sizes.items())]
    step = " iteration 9/ 99 | elapsed time per iteration (ms): 3917.1 | global batch size: 64 |"
    lines += ["--- end of arguments ---", *[step + " lm loss: 9.5E+00 |" * 8] * 20_000 * scale]
    return importing("train.log", "\n".join(lines))


def import_traces(scale):
    tools = runpy.run_path(str(ROOT / "tests/gpu_traces.py"))
    Path("traces").mkdir()
    job = tools["planted"]("1f1b", 0.013, 6, 48 * scale)
    tools["write_traces"](Path("traces"), [job])
    return ["import", "traces"], "pipesim.import_job('traces')"


FEATURES = {
    "loading": loading,
    "explicit layers": explicit_layers,
    "transformer": transformer,
    "huggingface": huggingface,
    "onnx": onnx_graph,
    "traced module, run": partial(traced, "run"),
    "experts, estimate": partial(experts, "estimate"),
    "experts, verify": partial(experts, "verify"),
    "context, estimate": partial(context, "estimate"),
    "context, verify": partial(context, "verify"),
    "fp8": fp8,
    "recsys": recsys,
    "sparse input, SGD": partial(sparse_input, "sgd"),
    "sparse input, AdamW": partial(sparse_input, "adamw"),
    **{
        f"schedule {name}": partial(schedule, name) for name in ("1f1b", "zb-v", "lockstep", "auto")
    },
    "schedule file, zb-v": schedule_file,
    "verify": verify,
    "verify, miniature": verify_miniature,
    "record": record,
    "check": check,
    "compare": compare,
    "compare, tensor shards": compare_shards,
    "compare, no reference": compare_alone,
    "import script": import_script,
    "import log": import_log,
    "import traces": import_traces,
    "plan": plan,
    "plan --improve": improve,
    "sweep": sweep,
    "export megatron": partial(export, "megatron"),
    "export torch": partial(export, "torch"),
    "calibrate on kernels": calibrate,
    "calibrate on runs": calibrate_on_runs,
    "serving, estimate": partial(serving, "estimate", 40, 6144, parallel={"pipeline": 4}),
    "serving, plan": partial(serving, "plan", 40, 6144),
    "serving, parity": serving_parity,
    "report": partial(output, "report", "r.html"),
    "trace": partial(output, "trace", "t.json"),
}
