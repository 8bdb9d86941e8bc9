"""What a sweep's rows depend on in a module, so that a changed module is not taken as done."""

import inspect
from contextlib import suppress
from hashlib import sha256

from pipesim.model.tracing.cpu import to_array
from pipesim.model.tracing.subject import Module, named_tensors


def fingerprint(module: Module, with_values: bool) -> str:
    """Of its structure, its settings, the files of its classes, and its tensors."""
    digest = sha256(repr(module).encode())
    for each in module.modules():
        settings = {k: v for k, v in vars(each).items() if isinstance(v, int | float | str)}
        digest.update(repr((settings, getattr(each, "config", None))).encode())
    for kind in dict.fromkeys(map(type, module.modules())):
        with suppress(OSError, TypeError):  # a class that was typed at a prompt has no file
            digest.update(inspect.getsource(inspect.getmodule(kind) or kind).encode())
    for name, tensor in named_tensors(module).items():
        digest.update(repr((name, tensor.shape, tensor.dtype, tensor.requires_grad)).encode())
        if with_values and not tensor.is_meta:
            digest.update(to_array(tensor).tobytes())
    return digest.hexdigest()
