"""What the hooks and the launcher agree on. Each process writes to a folder of its own."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

FOLDER_VARIABLE, STEPS_VARIABLE = "PIPESIM_RECORDING", "PIPESIM_STEPS"
STATUS_FILE, STACK_FILE = "status.json", "stack.txt"
METADATA_KEY = "pipesim"
"""Under which a safetensors file has, as JSON, all that is not a tensor."""


@dataclass
class Status:
    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    has_optimizer: bool = False
    has_run_forward: bool = False
    backward_passes: int = 0
    """Before the first step."""
    steps: int = 0
    calls: int = 0
    """Whose outputs were recorded."""
    is_done: bool = False

    def write(self, folder: Path) -> None:
        scratch = folder / f".{STATUS_FILE}"
        scratch.write_text(json.dumps(asdict(self)))
        scratch.replace(folder / STATUS_FILE)

    @classmethod
    def read(cls, folder: Path) -> Status:
        return cls(**json.loads((folder / STATUS_FILE).read_text()))
