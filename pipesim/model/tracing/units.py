"""Which submodules are layers, and which of those are the blocks that a split counts."""

from collections.abc import Iterator

from torch import nn

from pipesim.model.tracing.subject import Module


def find_units(module: Module) -> dict[str, bool]:
    """By path, whether it is a block. A call of one inside another makes no layer."""
    blocks = set(_blocks(module, ""))
    around = {path[:end] for path in blocks for end, letter in enumerate(path) if letter == "."}
    total = _size(module)

    def is_opened(path: str, each: Module) -> bool:
        if path in around or _is_list(each):
            return True
        # With no blocks to go by, a wrapper or a chain would be too coarse to split.
        is_coarse = isinstance(each, nn.Sequential) or 3 * _size(each) > 2 * total
        return not blocks and is_coarse and any(_children(each, path))

    def units(parent: Module, prefix: str) -> Iterator[tuple[str, bool]]:
        for path, each in _children(parent, prefix):
            if path not in blocks and is_opened(path, each):
                yield from units(each, path)
            else:
                yield path, path in blocks

    return dict(units(module, ""))


def _blocks(module: Module, prefix: str) -> Iterator[str]:
    """The members of each outermost list, and the compound ones of a `Sequential`."""
    children = list(_children(module, prefix))
    is_numbered = isinstance(module, nn.ModuleDict) and all(map(str.isdigit, module))
    is_stack = isinstance(module, nn.ModuleList) or is_numbered
    compound = [path for path, each in children if any(_children(each, path))]
    for path, each in children:
        is_link = isinstance(module, nn.Sequential) and len(compound) > 1 and path in compound
        if (is_stack or is_link) and not _is_list(each):
            yield path
        else:
            yield from _blocks(each, path)


def _is_list(module: Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict)


def _children(module: Module, prefix: str) -> Iterator[tuple[str, Module]]:
    for name, each in module.named_children():
        if name != "parametrizations":  # they compute a weight, and are a part of its layer
            yield f"{prefix}.{name}".lstrip("."), each


def _size(module: Module) -> int:
    return sum(each.numel() for each in module.parameters())
