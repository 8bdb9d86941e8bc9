"""Every feature through the command line and through Python, at a usual size and at ten times that.

usage: features.py [WORD...]     only the features whose names have one of these words

Each figure is from a fresh process. The Python time is that of a second call, so it leaves out the
imports. Memory is the command's peak resident size.
"""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from pipesim.schedule.catalogue import SCHEDULES

ROOT = Path(__file__).parents[1]
TIMER = """
import pipesim, sys, time
exec(sys.argv[1])
start = time.perf_counter()
exec(sys.argv[1])
print(time.perf_counter() - start)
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
    sizes = {"dense_features": 64, "bottom": [256], "tables": [5000] * 12 * scale, "top": [256]}
    scenario(
        {"recsys": sizes | {"width": 32}}, batch={"micro_batch_size": 16, "batches_per_step": 4}
    )
    return plain("run")


def sparse_input(scale):
    inputs = {"x": {"shape": [300_000 * scale], "density": 0.002}}
    layers = [{"name": "a", "op": "matmul", "width": 8}, {"name": "b", "op": "linear", "width": 4}]
    scenario({"inputs": inputs, "layers": layers}, 2, training={"optimizer": "sgd"})
    return plain("run")


def onnx_graph(scale):
    import numpy as np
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
    pipesim_command(["export", "s.yaml", "--to", "torch-csv", "-o", "order.csv"])
    return schedule("order.csv", scale)


def verify(scale):
    scenario(qwen(4 * scale), training={"clip_grad_norm": 1})
    return plain("verify")


def verify_miniature(scale):
    scenario(qwen(48, 6144), 8, 24 * scale, training={"clip_grad_norm": 1})
    return plain("verify")


def compare(scale):
    import numpy as np
    from safetensors.numpy import save_file

    generator = np.random.default_rng(0)
    names = [f"{kind}/layer{n}.weight" for n in range(24 * scale) for kind in ("weight", "grad")]
    tensors = {name: generator.standard_normal((384, 384), "f4") for name in names}
    parts = {"whole": names, "rank0": names[:24], "rank1": names[24:]}
    for file, part in parts.items():
        save_file({name: tensors[name] for name in part}, f"{file}.safetensors")
    whole, *ranks = (f"{file}.safetensors" for file in parts)
    return ["compare", *ranks, "--reference", whole], f"pipesim.compare({ranks}, {whole!r})"


def plan(scale):
    scenario(
        qwen(36, 4608, 100_000) | {"dtype": "bf16"},
        batch={"global_size": 192 * scale, "seq": 3072},
        hardware={"device": "h200", "count": 24 * scale, "network": "1600 Gb/s"},
        parallel={},
        training={"lr": 1e-4},
        runtime={"framework": "megatron"},
    )
    return plain("plan")


def sweep(scale):
    grid = {"batch.seq": [64 * n for n in range(1, 1 + 10 * scale)], "parallel.pipeline": [2, 3, 6]}
    scenario(qwen(30, 3072), training={"lr": 1e-4}, sweep=grid)
    return plain("sweep")


def calibrate(scale):
    header, *rows = next(ROOT.rglob("h100_kernels.csv")).read_text().splitlines()
    Path("t.csv").write_text("\n".join([header, *rows * scale]))
    return ["calibrate", "t.csv", "-o", "a.yaml"], "pipesim.calibrate('t.csv')"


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


FEATURES = {
    "loading": loading,
    "explicit layers": explicit_layers,
    "transformer": transformer,
    "huggingface": huggingface,
    "recsys": recsys,
    "sparse input": sparse_input,
    "onnx": onnx_graph,
    **{f"schedule {name}": partial(schedule, name) for name in SCHEDULES},
    "schedule file": schedule_file,
    "verify": verify,
    "verify, miniature": verify_miniature,
    "compare": compare,
    "plan": plan,
    "sweep": sweep,
    "calibrate": calibrate,
    "import script": import_script,
    "import log": import_log,
    "report": partial(output, "report", "r.html"),
    "trace": partial(output, "trace", "t.json"),
}


def pipesim_command(arguments):
    """Seconds, and peak megabytes. A small parent starts it, since a child inherits the peak."""
    script = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "ran = subprocess.run(sys.argv[1:], capture_output=True); assert ran.returncode < 2, ran;"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", script, sys.executable, "-m", "pipesim", *arguments]
    time_s, kilobytes = map(float, subprocess.check_output(command).split())
    return time_s, kilobytes / 1000


def measure(feature, scale):
    with TemporaryDirectory() as folder:
        os.chdir(folder)
        arguments, statement = feature(scale)
        command_s, megabytes = pipesim_command(arguments)
        python_s = float(subprocess.check_output([sys.executable, "-c", TIMER, statement]))
        os.chdir(ROOT)
    return command_s, python_s, megabytes


def main(words):
    for arguments in (["--help"], ["estimate", "pytorch_tie_trap"], ["run", "weight_sharing"]):
        best_s = min(pipesim_command(arguments)[0] for _ in range(5))
        print(f"pipesim {' '.join(arguments)}: {best_s:.2f} s")
    print(
        "| Feature | Command, s | Python, s | Peak, MB | Python's growth |\n|---|---|---|---|---|"
    )
    for name, feature in FEATURES.items():
        if not words or any(word in name for word in words):
            usual, large = measure(feature, 1), measure(feature, 10)
            pairs = zip(usual, large, (".2f", ".3f", ".0f"), strict=True)
            cells = " | ".join(f"{small:{form}} / {big:{form}}" for small, big, form in pairs)
            print(f"| {name} | {cells} | {large[1] / usual[1]:.1f}x |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
