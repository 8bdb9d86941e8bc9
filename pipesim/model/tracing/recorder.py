"""Running a module on the meta device, and writing down the operators that it calls.

Autograd's dispatch is skipped meanwhile. Operators then arrive as the code called them (`linear`,
`dropout`, `scaled_dot_product_attention`), and not yet decomposed for some device.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from operator import or_
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import CheckpointFunction

from pipesim.model.tracing.calls import (
    DETACH,
    Argument,
    AtenCall,
    Invocation,
    Strided,
    Tensor,
    ViewStep,
    aten,
    mapped,
    tensors_in,
)
from pipesim.model.tracing.cpu import EagerMode, grouped_mm
from pipesim.model.tracing.kernels import attention_result
from pipesim.model.tracing.literals import Literals
from pipesim.model.tracing.values import Guard, Origin, TracedTensor, Use, evaluate
from pipesim.ops.base import Context

MOST_CALLS = 1_000_000
_READS = {aten.item, aten.is_nonzero, aten._local_scalar_dense, aten.equal, aten.allclose}
_INDEXING = {aten.index, aten.index_put, aten.index_put_}
_ON_META = {
    aten.scaled_dot_product_attention.default: attention_result,
    aten._grouped_mm.default: grouped_mm,
}
_META = torch.device("meta")
_DRAWS = 64
"""A branch that this many random draws all take is no matter of chance, as under a rate of 0."""


class UntraceableError(Exception):
    """Whoever catches it adds the submodule and the line."""


class _Seen(NamedTuple):
    tensor: Tensor
    """Kept alive, so that no other tensor gets its `id`."""
    twin: Tensor
    """The same on the meta device."""
    storage: int
    views: tuple[ViewStep, ...] = ()
    """From the whole storage to this tensor."""


class CallRecorder(EagerMode):
    def __init__(self, examples: Callable[[], Mapping[str, Tensor]], place: Callable[[], str]):
        """`examples` gives inputs with values, and `place` says which line is running."""
        super().__init__()
        self.calls = 0
        self.guards: list[Guard] = []
        self._examples, self._place = examples, place
        self._seen: dict[int, _Seen] = {}
        """By the tensor's `id`."""
        self._latest: dict[int, TracedTensor] = {}
        """By storage."""
        self._results: dict[AtenCall, tuple[AtenCall, list[Strided]]] = {}
        """Blocks repeat their calls, and many meta kernels are slow Python."""
        self._constants: dict[Any, TracedTensor] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
            if function is CheckpointFunction:
                return args[0](*args[2:])
            with _disable_current_modes(), patched(None):
                return self._record(function.apply, args, kwargs)

        def patched(replacement: Any) -> Any:
            # `Function.apply` ends here, even where the code has bound it beforehand.
            base = torch.autograd.function._SingleLevelFunction
            own = classmethod(replacement) if replacement else vars(torch._C._FunctionBase)["apply"]
            return patch.object(base, "apply", own)

        below_autograd = torch._C._AutoDispatchBelowAutograd
        with torch.enable_grad(), below_autograd(), patched(apply), Literals(self.read), self:
            yield

    def declare(self, tensor: Tensor, value: TracedTensor, twin: Tensor = None) -> None:
        twin = tensor if twin is None else twin
        self._seen[id(tensor)] = self._seen[id(twin)] = _Seen(tensor, twin, _storage(twin))
        self._latest[_storage(twin)] = value

    def use(self, tensor: Tensor) -> Use:
        if id(tensor) not in self._seen:
            self._adopt(tensor)
        _, _, storage, views = self._seen[id(tensor)]
        return Use(self._latest[storage], views)

    def read(self, tensor: Tensor) -> Tensor:
        """Its values, for Python to branch on."""
        use = self.use(tensor)
        origin = use.value.origin
        if Origin.WEIGHTS in origin:
            raise UntraceableError(
                "its Python code reads a value that depends on the weights, so no one graph holds. "
                "Use tensor operators there, such as torch.where"
            )
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            given = self._examples() if origin & (Origin.INDICES | Origin.FLOATS) else {}
            seeds = range(_DRAWS if Origin.CHANCE in origin else 1)
            answer, *others = (evaluate(use, given, torch.float32, Context(seed=n)) for n in seeds)
            if not all(torch.equal(answer, each) for each in others):
                raise UntraceableError("it branches on a random number, so no one graph holds")
        if given:
            self.guards.append(Guard(use, answer, self._place()))
        return answer

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if op.overloadpacket in _READS:
                return op(*mapped(args, self.read), **kwargs)
            if op is aten.lift_fresh.default:
                return self._twin(args[0])
            if torch.Tag.inplace_view in op.tags:
                return self._view_in_place(op, args, kwargs)
            if op in (aten.type_as.default, aten.to.other):
                args = self._without_likeness(args, 1)
            elif (name := op.overloadpacket.__name__).endswith("_like") or name.startswith("new_"):
                args = self._without_likeness(args, 0)
            if op.overloadpacket in _INDEXING:
                args = (args[0], self._without_constant_masks(args[1]), *args[2:])
            args = [_META if isinstance(each, torch.device) else each for each in args]
            if "device" in kwargs:
                kwargs = kwargs | {"device": _META}
            return self._record(op, args, kwargs)

    def _without_likeness(self, args: Any, index: int) -> list[Any]:
        """`zeros_like(x)` depends on no value of x, so a constant takes its place."""
        like = args[index]
        sizes = ((), ()) if index else (like.shape, torch.empty_like(self._twin(like)).stride())
        blank = self._record(
            aten.empty_strided.default, sizes, {"dtype": like.dtype, "device": _META}
        )
        return [*args[:index], blank, *args[index + 1 :]]

    def _without_constant_masks(self, indices: list[Tensor]) -> list[Tensor]:
        """The meta device cannot count what a mask selects, so its places stand in for it."""
        places: list[Tensor] = []
        for each in indices:
            is_mask = each is not None and each.dtype == torch.bool and each.ndim
            is_known = is_mask and not self.use(each).value.origin
            places += self.read(each).nonzero().unbind(1) if is_known else [each]
        return places

    def _record(self, function: Any, args: Any, kwargs: Any) -> Any:
        storages: dict[int, int] = {}

        def slot(tensor: Tensor) -> Argument:
            value, views = self.use(tensor)
            storage = self._seen[id(tensor)].storage
            if storage not in storages:  # equal constants are one value, but several tensors
                storages[storage] = len(values)
                values.append(value)
            return Argument(storages[storage], views)

        values: list[TracedTensor] = []
        invocation = Invocation.of(function, args, kwargs, slot)
        targets = [self._seen[id(each)].storage for each in _written(function, args, kwargs)]
        written = tuple([storages[each] for each in targets])
        layouts = tuple([each.layout for each in values])
        call = AtenCall(invocation, layouts, written, torch.is_grad_enabled())
        if known := self._results.get(call):
            call, returned = known[0], known[1][0].empty()
        else:
            twins = mapped(args, self._twin)
            settings = {name: mapped(each, self._twin) for name, each in kwargs.items()}
            try:
                returned = _ON_META.get(function, function)(*twins, **settings)
            except (NotImplementedError, RuntimeError) as error:
                return self._with_values(function, args, kwargs, error)
            if written:
                self._add(call, values, [layouts[each] for each in written], targets)
                return returned
            if any(_storage(each) in storages for each in tensors_in(returned)):
                return self._view(function, args, kwargs, returned)
            if torch.is_tensor(returned) and _is_whole(returned):
                self._results[call] = call, [Strided.of(returned)]
        returned = mapped(returned, _whole)
        results = tensors_in(returned)
        for each in results:
            self._seen[id(each)] = _Seen(each, each, _storage(each))
        self._add(call, values, [*map(Strided.of, results)], [*map(_storage, results)])
        return returned

    def _add(
        self,
        call: AtenCall,
        operands: list[TracedTensor],
        results: list[Strided],
        storages: list[int],
    ) -> None:
        self.calls += 1
        if self.calls > MOST_CALLS:
            message = f"it calls more than {MOST_CALLS:,} operators, as a loop over tokens may"
            raise UntraceableError(f"{message}. Use a shorter sequence")
        origin = reduce(or_, [each.origin for each in operands], Origin.CONSTANT)
        if call.is_random:
            origin |= Origin.CHANCE
        if any(operands[each].load and operands[each].name for each in call.written):
            origin |= Origin.STATE
        flows = call.grad_enabled and any(
            operands[slot.operand].differentiable and DETACH not in slot.views
            for slot in _slots((call.invocation.args, call.invocation.kwargs))
        )
        for result, (layout, storage) in enumerate(zip(results, storages, strict=True)):
            keeps = bool(call.written) and operands[call.written[result]].differentiable
            value = TracedTensor(layout, origin, layout.is_inexact and (flows or keeps))
            value.call, value.operands = call, tuple(operands)
            value.result, value.order = result, self.calls
            if not origin:  # so that blocks which each build the same mask are alike
                value = self._constants.setdefault((call, value.operands, result), value)
            self._latest[storage] = value

    def _view(self, function: Any, args: Any, kwargs: Any, returned: Any) -> Any:
        results, sources = tensors_in(returned), tensors_in([*args, *kwargs.values()])
        if all(id(each) in self._seen for each in results):
            return returned
        if not hasattr(function, "decompose"):  # an autograd.Function, whose backward must stay
            return self._record(_Copying(function), args, kwargs)
        if len(sources) > 1:  # such as `view_as`, which needs only a shape of the other
            with self:
                return function.decompose(*args, **kwargs)
        _, _, storage, views = self._seen[id(sources[0])]
        view = ViewStep(Invocation.of(function, args, kwargs, lambda _: Argument(0)))
        # PyTorch also detaches what a factory gives, which must not stop later gradients.
        has_gradient = self._latest[storage].differentiable
        cut = (DETACH,) if has_gradient and not torch.is_grad_enabled() else ()
        for index, each in enumerate(results):
            steps = (*cut, view._replace(result=index)) if has_gradient or view != DETACH else ()
            self._seen[id(each)] = _Seen(each, each, storage, views + steps)
        return returned

    def _view_in_place(self, op: Any, args: Any, kwargs: Any) -> Tensor:
        name = op.overloadpacket.__name__
        if name not in ("squeeze_", "unsqueeze_", "transpose_", "t_", "detach_"):
            raise UntraceableError(f"it calls {name}, which changes a tensor's storage")
        viewing = getattr(getattr(aten, name[:-1]), op._overloadname)
        view = self._record(viewing, args, kwargs)
        self._seen[id(args[0])] = self._seen[id(view)]._replace(tensor=args[0], twin=args[0])
        return op(*args, **kwargs)

    def _with_values(self, function: Any, args: Any, kwargs: Any, error: Exception) -> Any:
        """For a call that the meta device cannot run, since values decide its result's shape."""
        tensors = tensors_in([*args, *kwargs.values()])
        if not any(self.use(each).value.origin for each in tensors):
            real = {name: mapped(each, self.read) for name, each in kwargs.items()}
            return mapped(function(*mapped(args, self.read), **real), self._twin)
        tags = getattr(function, "tags", ())
        if torch.Tag.dynamic_output_shape in tags or "data-" in str(error) or "meta" in str(error):
            message = f"the shape of what {function} gives depends on values, so no one graph holds"
            raise UntraceableError(f"{message}. Keep shapes fixed, as with a mask") from None
        raise error

    def _adopt(self, tensor: Tensor) -> None:
        """A tensor that no recorded call made is a literal."""
        if tensor.is_meta:
            raise UntraceableError("it uses a meta tensor that is no parameter or buffer")
        if tensor.requires_grad:
            raise UntraceableError("it trains a tensor that is not among the module's parameters")
        with _disable_current_modes():
            literal = tensor.detach().clone(memory_format=torch.contiguous_format)
            layout = Strided.of(literal)
            key = layout, repr(literal.tolist()) if literal.numel() <= 64 else id(tensor)
            value = self._constants.setdefault(key, TracedTensor(layout, load=lambda: literal))
            self.declare(tensor, value, layout.empty())

    def _twin(self, tensor: Tensor) -> Tensor:
        self.use(tensor)
        return self._seen[id(tensor)].twin


class _Copying:
    """An `autograd.Function` that gives a view of its input, made to give a tensor of its own."""

    def __init__(self, apply: Any):
        self._apply, self.__self__ = apply, apply.__self__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._apply(*args, **kwargs)
        return result.clone() if torch.is_tensor(result) else tuple(x.clone() for x in result)


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _is_whole(tensor: Tensor) -> bool:
    size_bytes = tensor.numel() * tensor.element_size()
    return bool(tensor.storage_offset() == 0 and tensor.untyped_storage().nbytes() == size_bytes)


def _whole(tensor: Tensor) -> Tensor:
    """A composite operator may give a view of something that it made."""
    if tensor.is_meta and _is_whole(tensor):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=_META)


def _written(function: Any, args: Any, kwargs: Any) -> list[Tensor]:
    if not (schema := getattr(function, "_schema", None)) or not schema.is_mutable:
        return []
    given = dict(zip([each.name for each in schema.arguments], args, strict=False)) | kwargs
    names = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    return tensors_in([given.get(name) for name in names])


def _slots(frozen: Any) -> Iterator[Argument]:
    if isinstance(frozen, Argument):
        yield frozen
    elif type(frozen) is tuple:
        for each in frozen:
            yield from _slots(each)
