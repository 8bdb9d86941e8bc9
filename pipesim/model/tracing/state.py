"""A module's weights and buffers from safetensors files."""

from pathlib import Path

from pipesim.errors import ScenarioError
from pipesim.model.sources import checkpoint_files
from pipesim.model.tracing.calls import Tensor
from pipesim.model.tracing.cpu import from_array
from pipesim.model.tracing.subject import Module, named_tensors
from pipesim.ops.tensor_files import TensorFile

KEY = "model.weights"


def read_state(module: Module, path: Path) -> dict[str, Tensor]:
    """A tied weight may be stored under any of its names."""
    files = [TensorFile(each, KEY) for each in checkpoint_files(path)]
    holders = {name: file for file in files for name in file.names}
    own = module.state_dict(keep_vars=True)
    stored_as = {id(own[name]): name for name in own if name in holders}
    parameters, state = dict(module.named_parameters()), {}
    for name, tensor in named_tensors(module).items():
        if stored := stored_as.get(id(tensor)):
            state[name] = from_array(holders[stored].read(stored))
            if state[name].shape != tensor.shape:
                message = f"the checkpoint's {stored} is {list(state[name].shape)}, but the module"
                raise ScenarioError(f"{message} needs {list(tensor.shape)}.", KEY)
        elif name in parameters:
            raise ScenarioError(f"the checkpoint has no tensor {name}. Is it this module's?", KEY)
    return state
