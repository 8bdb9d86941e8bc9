"""Timings of single operators: their CSV form, and the kernels that each stands for."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from inspect import signature
from pathlib import Path

from pipesim import limits
from pipesim.cost.kernel_rules import eager
from pipesim.cost.kernel_rules.work import Rule, Site, Work, memory_bound, own_work
from pipesim.errors import ScenarioError, suggest
from pipesim.files import read_rows
from pipesim.formats import FLOAT_FORMATS
from pipesim.ops.activations import Gelu
from pipesim.ops.attention import Attention
from pipesim.ops.base import Kernel, Op
from pipesim.ops.combining import Multiply
from pipesim.ops.embeddings import Embedding
from pipesim.ops.losses import CrossEntropy
from pipesim.ops.matmul import Linear
from pipesim.ops.norms import LayerNorm, RmsNorm
from pipesim.ops.tensors import Spec

COLUMNS = ("op", "dtype", "shape", "device_us")
_TIMES = ("device_us", "eager_us")
_TRUE = ("1", "true", "yes", "y")
_FALSE = ("", "0", "false", "no", "n")
_HOST_COPIES = ("copy_host_to_device", "copy_device_to_host")
"""Allowed in a file, but no constant depends on them."""


@dataclass(frozen=True)
class Timing:
    op: str
    dtype: str
    shape: Mapping[str, int]
    device_s: float
    """With launches queued ahead."""
    eager_s: float | None = None
    """With the host's launch."""

    @cached_property
    def kernels(self) -> Sequence[Kernel]:
        name, passes = _OPERATORS[self.op]
        work = _WORK[name](self.dtype, **self.shape)
        by_pass = (work.forward, work.input_grad, work.weight_grad)
        return [kernel for index in passes for kernel in by_pass[index]]


def _work(
    op: Op, inputs: list[Spec], weights: Sequence[Spec] = (), rule: Rule | None = None
) -> Work:
    operands = [*inputs, *weights]
    of_inputs = [each.is_float for each in inputs] + [False] * len(weights)
    of_weights = [False] * len(inputs) + [True] * len(weights)
    site = Site(op, operands, op.output(*operands), of_inputs, of_weights)
    return rule(site, own_work(site)) if rule else own_work(site)


def _norm(op: RmsNorm) -> Callable[..., Work]:
    return lambda dtype, rows, width: _work(
        op, [Spec((rows, width), dtype)], [Spec((width,), dtype)]
    )


def _softmax(dtype: str, rows: int, width: int) -> Work:
    x = Spec((rows, width), dtype)
    return Work(memory_bound("softmax", x, 2), memory_bound("elementwise", x, 3, 3))


def _broadcast_product(dtype: str, rows: int, width: int) -> Work:
    x = Spec((rows, width), dtype)
    forward = memory_bound("strided", x, 2)
    return Work(
        forward, forward, memory_bound("elementwise", x, 3) + memory_bound("reduction", x, 1)
    )


_WORK: dict[str, Callable[..., Work]] = {
    "linear": lambda dtype, m, n, k: _work(Linear(), [Spec((m, k), dtype)], [Spec((n, k), dtype)]),
    "causal_attention": lambda dtype, batch, heads, seq, head_dim: _work(
        Attention(heads, heads), [Spec((batch, seq, heads * head_dim), dtype)] * 3
    ),
    "layer_norm": _norm(LayerNorm()),
    "rms_norm": _norm(RmsNorm()),
    "gelu": lambda dtype, rows, width: _work(Gelu(), [Spec((rows, width), dtype)]),
    "softmax": _softmax,
    "mul": lambda dtype, rows, width: _work(Multiply(), [Spec((rows, width), dtype)] * 2),
    "mul_broadcast": _broadcast_product,
    "cross_entropy": lambda dtype, rows, vocab: _work(
        CrossEntropy(),
        [Spec((rows, vocab), dtype), Spec((rows,), "int64")],
        (),
        eager.cross_entropy,
    ),
    "embedding": lambda dtype, rows, vocab, width: _work(
        Embedding(), [Spec((rows,), "int64")], [Spec((vocab, width), dtype)], eager.embedding
    ),
    "adamw_fused": lambda dtype, params: Work(memory_bound("optimizer", Spec((params,), dtype), 7)),
    "copy_on_device": lambda dtype, bytes: Work(
        memory_bound("elementwise", Spec((bytes,), "uint8"), 2)
    ),
}
_FORWARD_ONLY = ("adamw_fused", "copy_on_device")
_OPERATORS: dict[str, tuple[str, tuple[int, ...]]] = {
    **{name: (name, (0,)) for name in _WORK},
    **{f"{name}_backward": (name, (1, 2)) for name in _WORK if name not in _FORWARD_ONLY},
    "linear_input_grad": ("linear", (1,)),
    "linear_weight_grad": ("linear", (2,)),
}
"""For each name in a file: whose work it is, and which passes of that."""


def read_timings(path: Path) -> list[Timing]:
    """Rows with a true `warm_up` column are left out."""
    rows = _rows_by_line(path)
    decimal_mark = _decimal_mark(row.get(name, "") for row in rows.values() for name in _TIMES)
    timings = []
    for line, row in rows.items():
        try:
            if row["op"] not in _HOST_COPIES and not _is_warm_up(row.get("warm_up", "")):
                timings.append(_timing(row, decimal_mark))
        except ValueError as error:
            raise ScenarioError(str(error), file=str(path), line=line) from None
    if not timings:
        raise ScenarioError("has no timings.", file=str(path))
    return timings


def _rows_by_line(path: Path) -> dict[int, dict[str, str]]:
    """In lower case. The header is the first row that names the most columns."""
    rows = [
        [cell.lower() for cell in cells] for cells in read_rows(path, limits.SCHEDULE_FILE_BYTES)
    ]
    headers = [[re.sub(r"[\s-]+", "_", cell) for cell in cells] for cells in rows] or [[]]
    top = max(range(len(headers)), key=lambda index: len({*COLUMNS} & {*headers[index]}))
    header = headers[top]
    for name in (*COLUMNS, "eager_us", "warm_up"):
        if header.count(name) > 1 or (name in COLUMNS and name not in header):
            found = "more than one" if name in header else "no"
            message = f"has {found} column {name!r}. It needs {', '.join(COLUMNS)}."
            raise ScenarioError(message, file=str(path), line=top + 1)
    by_line = {}
    for index in range(top + 1, len(rows)):
        if any(rows[index][len(header) :]):  # as an unquoted decimal comma makes
            message = (
                f"has more cells than the header's {len(header)}. Write decimals with a point."
            )
            raise ScenarioError(message, file=str(path), line=index + 1)
        if any(rows[index]) and headers[index] != header:  # files that were joined repeat it
            by_line[index + 1] = dict(zip(header, rows[index] + [""] * len(header), strict=False))
    return by_line


def _is_warm_up(cell: str) -> bool:
    if cell not in (*_TRUE, *_FALSE):
        raise ValueError(f"warm_up is {cell[:60]!r}. Write true or false.")
    return cell in _TRUE


def _timing(row: Mapping[str, str], decimal_mark: str | None) -> Timing:
    op, dtype = row["op"], row["dtype"]
    if op not in _OPERATORS:
        raise ValueError(f"unknown op {op[:60]!r}. {suggest(op, _OPERATORS)}")
    if dtype not in FLOAT_FORMATS and op != "copy_on_device":
        raise ValueError(f"unknown dtype {dtype[:60]!r}. {suggest(dtype, FLOAT_FORMATS)}")
    names = list(signature(_WORK[_OPERATORS[op][0]]).parameters)[1:]
    parts = re.sub(r"\s*=\s*", "=", row["shape"]).split()
    sizes = dict(part.partition("=")[::2] for part in parts)
    are_counts = all(size.isdecimal() and 0 < int(size) < 2**40 for size in sizes.values())
    if sizes.keys() != set(names) or not are_counts:
        example = " ".join(f"{name}=64" for name in names)
        raise ValueError(f"the shape of {op} is written like {example!r}.")
    eager_s = _seconds(row["eager_us"], decimal_mark) if row.get("eager_us") else None
    shape = {name: int(size) for name, size in sizes.items()}
    return Timing(op, dtype, shape, _seconds(row["device_us"], decimal_mark), eager_s)


def _decimal_mark(numbers: Iterable[str]) -> str | None:
    """None where a comma could be misread: beside decimal points, or only ever as in 1,234."""
    marked = [number for number in numbers if "," in number or "." in number]
    last_marks = {max(".,", key=number.rfind) for number in marked}
    if "," not in last_marks:
        return "."
    may_be_thousands = all(re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", number) for number in marked)
    return None if may_be_thousands or "." in last_marks else ","


def _seconds(microseconds: str, decimal_mark: str | None) -> float:
    if decimal_mark is None and "," in microseconds:
        raise ValueError(
            f"the comma in {microseconds[:60]!r} may mark decimals or thousands. Write decimals "
            "with a point, and leave thousands unmarked."
        )
    whole, _, fraction = microseconds.partition(decimal_mark or ".")
    digits = re.sub(r"[.,\s'](?=\d{3})", "", whole)
    with suppress(ValueError):
        if 0 < (time_s := float(f"{digits}.{fraction}" if fraction else digits) * 1e-6) < math.inf:
            return time_s
    raise ValueError(f"{microseconds[:60]!r} is not a positive number of microseconds.")
