"""Trace every causal language model of transformers from its default config, or those named.

Each is estimated whole, its parameters are counted against transformers' own model, and it is
verified as a miniature on two stages. Run: python benchmarks/tracing.py [MODEL_TYPE...]
"""

import signal
import sys
import time
from contextlib import contextmanager

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import pipesim
from pipesim.parity.simulated.verification import verify

LIMIT_S = 20
"""Of CPU time, for each estimate and each verification."""


class TooSlow(BaseException):
    pass


@contextmanager
def limited():
    def stop(*_):
        raise TooSlow(f"over {LIMIT_S} s")

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, LIMIT_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def own_parameters(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    return sum(each.numel() for each in model.parameters())


def measure(model_type, row):
    scenario = {
        "model": {"huggingface": {"model_type": model_type}, "trace": True},
        "batch": {"micro_batch_size": 1, "batches_per_step": 2, "seq": 32},
        "hardware": {"device": "h100-sxm"},
        "parallel": {"pipeline": 2},
        "training": {"optimizer": "sgd", "steps": 1},
    }
    with limited():
        setup = pipesim.estimate(scenario).setup
    row["parameters"] = setup.graph.parameters
    row["exact"] = row["parameters"] == own_parameters(model_type)
    with limited():
        parity = verify(setup, shrink=True)
    row["verdict"] = parity.verdict if parity.miniature else "not shrunk"
    row["remark"] = "" if parity.verdict == "pass" else parity.message


def main(model_types):
    transformers.logging.set_verbosity_error()
    print("model_type,parameters,exact,verdict,cpu_s,remark")
    rows = []
    for model_type in model_types:
        row, started_s = dict.fromkeys(("parameters", "exact", "verdict"), ""), time.process_time()
        try:
            measure(model_type, row)
        except (Exception, TooSlow) as error:
            row["remark"] = " ".join(str(error).split()).replace(transformers.__path__[0], "")
        rows.append(row)
        *figures, remark = row.values()
        remark = remark[:300].replace('"', "'")
        spent_s = f"{time.process_time() - started_s:.1f}"
        print(model_type, *figures, spent_s, remark and f'"{remark}"', sep=",", flush=True)
    exact = sum(row["exact"] is True for row in rows)
    passed = sum(row["verdict"] == "pass" for row in rows)
    print(f"Of {len(rows)}: {exact} have the exact count, and {passed} pass.", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
