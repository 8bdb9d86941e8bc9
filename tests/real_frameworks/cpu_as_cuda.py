"""Megatron-Core asks for CUDA by name. This answers with the CPU, which computes the same."""

from contextlib import nullcontext
from unittest.mock import MagicMock

import torch
from torch.overrides import TorchFunctionMode


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if "cuda" in str(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


def _on_host(tensor, as_numpy=False, record_stream=False):
    """Megatron's own converts only a tensor that is on a GPU."""
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def install():
    """For the rest of this process."""
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    answers = {
        "current_device": lambda: "cpu",
        "synchronize": lambda *_: None,
        "manual_seed": torch.default_generator.manual_seed,
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "is_current_stream_capturing": lambda: False,
        "stream": lambda _: nullcontext(),
        "Stream": MagicMock(),
        "current_stream": MagicMock(),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, answer)
    random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    moe_utils.te_general_gemm = None  # its router tests this name, which only the engine defines
    token_dispatcher.maybe_move_tensor_to_cpu = _on_host
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    plain_type = torch.Tensor.type

    def type_on_cuda(tensor, *dtype):
        """Its optimizers check a tensor's type by name."""
        found = plain_type(tensor, *dtype)
        return found if dtype else "torch.cuda." + found.rpartition(".")[2]

    torch.Tensor.type = type_on_cuda
    _Redirect().__enter__()
