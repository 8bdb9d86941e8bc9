"""Transformer families as data. To add one, describe it in a file here and list it below."""

from pipesim.model.families.bert import BERT
from pipesim.model.families.gpt2 import GPT2
from pipesim.model.families.llama import LLAMA
from pipesim.model.families.qwen2 import QWEN2

FAMILIES = {"gpt2": GPT2, "llama": LLAMA, "qwen2": QWEN2, "bert": BERT}
"""By the `model_type` of a Hugging Face config."""
