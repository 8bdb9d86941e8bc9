"""What `pipesim record` adds to three AdamW steps of a 100M-parameter transformer, on one core.

CPU time and peak memory are the training process's own, so other work on the machine counts little.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

VOCAB, WIDTH, LAYERS, TOKENS, STEPS = 20_000, 768, 12, 128, 3


def train(report):
    import torch
    from torch import nn

    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, 0.0) for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(VOCAB, WIDTH), *blocks, nn.Linear(WIDTH, VOCAB))
    model[0].weight = model[-1].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    before_s = time.process_time()
    for tokens, targets in torch.randint(VOCAB, (STEPS, 2, TOKENS)):
        nn.functional.cross_entropy(model(tokens), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    figures = {
        "whole run, CPU s": time.process_time(),
        "steps alone, CPU s": time.process_time() - before_s,
        "peak memory, MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    Path(report).write_text(json.dumps(figures))


def main():
    import pipesim

    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        reports, folder = [Path(scratch, name) for name in "ab"], Path(scratch, "recording")
        subprocess.run([sys.executable, __file__, reports[0]], check=True)
        pipesim.record([sys.executable, __file__, reports[1]], folder, steps=STEPS)
        plain, recorded = (json.loads(each.read_text()) for each in reports)
        for key, value in plain.items():
            print(f"{key:20} {value:8.1f} {recorded[key]:8.1f} {recorded[key] / value:5.2f} times")
        print(f"files: {sum(each.stat().st_size for each in folder.iterdir()) / 2**20:.0f} MiB")


if __name__ == "__main__":
    train(sys.argv[1]) if sys.argv[1:] else main()
