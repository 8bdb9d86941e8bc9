"""Python's numbers pass to and from tensors without any operator, and meta would lose them."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.hooks import RemovableHandle

from pipesim.model.tracing.calls import Tensor, mapped


class Literals(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, read: Callable[[Tensor], Tensor]):
        super().__init__()
        self._read = read

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name in ("tolist", "numpy", "__array__"):
            answer = self._read(args[0])
            with _disable_current_modes():
                return function(answer, *args[1:], **kwargs)
        if name in ("register_hook", "retain_grad"):  # autograd is not running
            return RemovableHandle(OrderedDict())
        if name == "new_tensor":
            dtype = kwargs.get("dtype") or args[0].dtype
            function, name, args, kwargs = torch.tensor, "tensor", args[1:], {"dtype": dtype}
        if name in ("tensor", "as_tensor", "asarray") and args and not torch.is_tensor(args[0]):
            data = mapped(args[0], self._read)
            return function(data, *args[1:], **kwargs | {"device": "cpu"})
        if name in ("__getitem__", "__setitem__"):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = (args[0], tuple(map(_index, index)), *args[2:])
        return function(*args, **kwargs)


def _index(index: Any) -> Any:
    is_listed = isinstance(index, list | tuple | range) or getattr(index, "ndim", 0) > 0
    return torch.tensor(index) if is_listed and not torch.is_tensor(index) else index
