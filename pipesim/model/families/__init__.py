"""Transformer families as data. To add one, describe it in a file here and list it below."""

from pipesim.model.families.bert import BERT
from pipesim.model.families.deepseek import DEEPSEEK_V2, DEEPSEEK_V3
from pipesim.model.families.gemma3 import GEMMA3
from pipesim.model.families.gpt2 import GPT2
from pipesim.model.families.gpt_neox import GPT_NEOX
from pipesim.model.families.gpt_oss import GPT_OSS
from pipesim.model.families.llama import LLAMA
from pipesim.model.families.llama4 import LLAMA4
from pipesim.model.families.mistral import MISTRAL
from pipesim.model.families.mixtral import MIXTRAL
from pipesim.model.families.nemotron import NEMOTRON
from pipesim.model.families.olmo2 import OLMO2
from pipesim.model.families.phi3 import PHI3
from pipesim.model.families.qwen2 import QWEN2
from pipesim.model.families.qwen3 import QWEN3
from pipesim.model.families.qwen_moe import QWEN2_MOE, QWEN3_MOE

FAMILIES = {
    "gpt2": GPT2,
    "llama": LLAMA,
    "qwen2": QWEN2,
    "bert": BERT,
    "mistral": MISTRAL,
    "qwen3": QWEN3,
    "gemma3_text": GEMMA3,
    "phi3": PHI3,
    "olmo2": OLMO2,
    "gpt_neox": GPT_NEOX,
    "nemotron": NEMOTRON,
    "mixtral": MIXTRAL,
    "qwen2_moe": QWEN2_MOE,
    "qwen3_moe": QWEN3_MOE,
    "llama4_text": LLAMA4,
    "deepseek_v2": DEEPSEEK_V2,
    "deepseek_v3": DEEPSEEK_V3,
    "gpt_oss": GPT_OSS,
}
"""By the `model_type` of a Hugging Face config."""
