"""The `model.layers` and `model.inputs` sections: a graph written out by hand."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from pipesim.scenario.fields import Choice, Count, LocalPath, Positive, Section, Share, Whole

Operator = Literal[
    "embedding",
    "embedding_bag",
    "linear",
    "matmul",
    "layer_norm",
    "rms_norm",
    "batch_norm",
    "attention",
    "rotary",
    "positions",
    "gelu",
    "gelu_tanh",
    "silu",
    "relu",
    "sigmoid",
    "add",
    "multiply",
    "concatenate",
    "dot_interaction",
    "dropout",
    "to_csr",
    "to_row_sparse",
    "to_dense",
]


def _as_range(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value, value)


def _ascending(bounds: tuple[int, int]) -> tuple[int, int]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"found {list(bounds)}. Give the fewest lookups first, then the most.")
    return bounds


Lookups = Annotated[
    tuple[Whole, Count],
    BeforeValidator(_as_range, json_schema_input_type=int | tuple[int, int]),
    AfterValidator(_ascending),
]
Density = Annotated[Positive, Field(le=1)]


class InputEntry(Section):
    """A tensor that the host feeds to the model."""

    shape: list[Count] = Field(max_length=8, description="Without the batch axis.")
    dtype: Choice[Literal["int", "float", "bool"]] = Field(
        "float", description="Indices, values, or a traced module's mask."
    )
    high: Count | None = Field(
        None, description="Indices are below this. Default: the smallest `vocab` that reads them."
    )
    density: Density | None = Field(None, description="Makes it CSR, with this share of non-zeros.")
    distribution: Choice[Literal["uniform", "powerlaw"]] | None = Field(
        None, description="Where the non-zeros of a `density` lie. Default: `uniform`."
    )
    lookups: Lookups | None = Field(
        None, description="Makes it CSR, with this many weighted indices a row: a count or a range."
    )
    file: LocalPath | None = Field(
        None, description="Makes it CSR, read from SciPy's `.npz` or else from LIBSVM text."
    )
    first_index: Literal[0, 1] | None = Field(
        None, description="Of the columns in a LIBSVM file. Default: 1."
    )

    @property
    def is_sparse(self) -> bool:
        return bool(self.density or self.lookups or self.file)

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        kinds = [f"`{key}`" for key in ("density", "lookups", "file") if getattr(self, key)]
        if len(kinds) > 1:
            raise ValueError(f"{' and '.join(kinds)} each say where the non-zeros are. Keep one.")
        if kinds and (len(self.shape) != 1 or self.dtype != "float" or self.high):
            raise ValueError(
                f"{kinds[0]} makes a CSR matrix of values. Give only `shape: [width]`."
            )
        if self.distribution and not self.density:
            raise ValueError("`distribution` needs a `density`. Add one.")
        if self.first_index is not None and (not self.file or self.file.suffix.lower() == ".npz"):
            raise ValueError("`first_index` applies only to a LIBSVM `file`. Remove it.")
        if self.distribution == "powerlaw" and (self.density or 0) * self.shape[0] < 2:
            least = 2 / self.shape[0]
            raise ValueError(f"`powerlaw` needs two non-zeros a row: a density of {least:.3g}.")
        return self


class LayerEntry(Section):
    """One operator. Each takes only the keys that apply to it."""

    name: str = Field(min_length=1, description="Also the name of its output.")
    op: Choice[Operator] = Field(description="The operator.")
    inputs: list[str] | None = Field(None, description="Default: the layer before it.")
    weight: str | None = Field(None, description="Layers that name the same weight are tied.")
    vocab: Count | None = Field(None, description="Embeddings: rows of the table.")
    width: Count | None = Field(None, description="Embeddings, products: output width.")
    bias: bool | None = Field(None, description="`linear`, `layer_norm`. Default: true.")
    transpose: bool | None = Field(None, description="`matmul`: transpose the second operand.")
    epsilon: Positive | None = Field(None, description="Norms. Default: 1e-5.")
    heads: Count | None = Field(None, description="`attention`, `rotary`. Default: 1.")
    kv_heads: Count | None = Field(None, description="`attention`. Default: `heads`.")
    causal: bool | None = Field(None, description="`attention`. Default: true.")
    theta: Positive | None = Field(None, description="`rotary`. Default: 10000.")
    rate: Share | None = Field(None, description="`dropout`: the share of values dropped.")
    sparse_gradient: bool | None = Field(
        None, description="`embedding`: cost its gradient as row-sparse. Default: false."
    )
    storage: Choice[Literal["dense", "csr", "row_sparse"]] | None = Field(
        None, description="`matmul`: how its weight is stored. Default: `dense`."
    )
    density: Density | None = Field(
        None,
        description="`matmul`: the share of a sparse weight that is stored. "
        "Casts: the share that the costs assume. Default there: 1.",
    )
