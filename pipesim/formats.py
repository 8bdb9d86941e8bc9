"""The number formats that a tensor can have, and all that the other packages know of each."""

from typing import Literal, NamedTuple

FloatName = Literal["fp64", "fp32", "fp16", "bf16"]
"""The formats that a scenario may give a model."""
QuantizedName = Literal["fp8", "fp4"]
"""The formats that only a matmul's operands take, each with its scales."""


class Format(NamedTuple):
    numpy_name: str
    """PyTorch's too, and that of a Hugging Face config."""
    size_bytes: int
    computed_in: str
    """The NumPy type that holds its values in a simulated run."""
    runs_as: str | None = "fp32"
    """Whose peak rate a device reaches if it lists none for this format."""
    mantissa_bits: int = 0
    """0 for integers."""
    tolerance: float = 0.0
    """A relative L2 error that is several times what right runs show."""
    needs_loss_scale: bool = False
    """Whether small gradients underflow unless the loss is scaled up."""

    @property
    def epsilon(self) -> float:
        """The gap between 1 and the next value."""
        return 2.0**-self.mantissa_bits


FLOAT_FORMATS: dict[str, Format] = {
    "fp64": Format("float64", 8, "float64", "fp32", 52, 1e-10),
    "fp32": Format("float32", 4, "float32", None, 23, 1e-4),
    "fp16": Format("float16", 2, "float32", "bf16", 10, 2e-2, needs_loss_scale=True),
    "bf16": Format("bfloat16", 2, "float32", "fp16", 7, 1e-1),
}
_INTEGER_BYTES = {"bool": 1} | {
    f"{kind}{8 * size}": size for kind in ("int", "uint") for size in (1, 2, 4, 8)
}
FORMATS = FLOAT_FORMATS | {name: Format(name, size, name) for name, size in _INTEGER_BYTES.items()}

ITEM_BYTES = {name: each.size_bytes for name, each in FORMATS.items()}
NARROW_FORMATS = tuple(
    name for name, each in FLOAT_FORMATS.items() if each.numpy_name != each.computed_in
)
"""Those that run on tensor cores, which compute in fp32 and round the result."""
SCALED_FP8 = "fp8-scaled"
"""A kernel's format where each row or block has its own scale, and not the whole tensor."""
QUANTIZED_BYTES = {"fp8": 1.0, SCALED_FP8: 1 + 1 / 32, "fp4": 0.5 + 1 / 16}
"""Of one value. NVFP4 adds a one-byte scale to every 16."""
TENSOR_CORE_FORMATS = frozenset((*NARROW_FORMATS, *QUANTIZED_BYTES))
FLOATS_BY_NUMPY_NAME = {each.numpy_name: name for name, each in FLOAT_FORMATS.items()}
