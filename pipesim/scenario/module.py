"""`model.module`: the one value of a scenario that is an object, and so is never in a file."""

import sys
from typing import Annotated, Any

from pydantic import AfterValidator, PlainSerializer, WithJsonSchema

HOW_TO_GIVE = "Give an nn.Module in Python, or pass --module package.name:factory."


def _checked(module: Any) -> Any:
    torch = sys.modules.get("torch")  # whoever has a module has imported it
    if module is None or (torch and isinstance(module, torch.nn.Module)):
        return module
    if isinstance(module, str):
        raise ValueError(f"found {module!r:.80}, but a scenario file runs no code. {HOW_TO_GIVE}")
    raise ValueError(f"found a {type(module).__name__}. {HOW_TO_GIVE}")


def _class_name(module: Any) -> str | None:
    return None if module is None else type(module).__qualname__


TorchModule = Annotated[
    Any,
    AfterValidator(_checked),
    PlainSerializer(_class_name, when_used="json"),
    WithJsonSchema({"type": "null"}),
]
"""JSON has only the name of its class."""
