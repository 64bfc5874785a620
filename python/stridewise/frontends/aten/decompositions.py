"""PyTorch's own definition of an operator in terms of others, as a small graph."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree

from stridewise.dialects.layout import Layout
from stridewise.dialects.op import require
from stridewise.errors import Error
from stridewise.frontends.aten.descriptions import Described, describe
from stridewise.frontends.aten.formulas import Formula
from stridewise.frontends.aten.symbols import Translation
from stridewise.support import sizes
from stridewise.support.sizes import Size, Truth, Undecided


class Decomposition(NamedTuple):
    # From the tensors among the arguments, and then their changing sizes, to a list of the wanted results.
    module: fx.GraphModule
    facts: dict[fx.Node, Any]
    # The definition takes another branch for sizes that fail one of these.
    conditions: list[Truth]


def decompose(op: torch._ops.OpOverload, arguments: Any, wanted: tuple[int, ...] | None) -> Decomposition:
    """`arguments` describes `(args, kwargs)`."""
    leaves, structure = pytree.tree_flatten(arguments)
    if op.name().startswith(("aten::upsample_bi", "aten::upsample_tri", "aten::upsample_linear")):
        # These do not round as PyTorch's kernels do.
        require(leaves[0].torch_dtype.is_floating_point, "it interpolates integers")
    # Numbers that compare equal, as 1 and 1.0 or the two zeros do, need not give equal graphs.
    # Nor need equal arguments, since a definition computes some values in the default dtype.
    return _traced(op, tuple(leaves), structure, wanted, f"{arguments!r} {torch.get_default_dtype()}")


@functools.lru_cache(maxsize=1024)
def _traced(
    op: torch._ops.OpOverload, leaves: tuple, structure: Any, wanted: tuple[int, ...] | None, _spelling: str
) -> Decomposition:
    definition, changing = _definition(op), _changing_sizes(op, leaves)
    count = sum(isinstance(leaf, Described) for leaf in leaves)

    def call(*inputs: Any) -> list[torch.Tensor]:
        tensors, numbers = iter(inputs), dict(zip(changing, inputs[count:]))
        filled = [
            next(tensors) if isinstance(leaf, Described) else numbers.get(leaf, leaf) for leaf in leaves
        ]
        args, kwargs = pytree.tree_unflatten(filled, structure)
        results = definition(*args, **kwargs)
        if results is NotImplemented:
            raise NotImplementedError("it does not cover these arguments")
        return [results] if wanted is None else [results[n] for n in wanted]

    # Dynamo's own environment takes no more guards by now.
    environment = ShapeEnv() if changing else None
    symbols = {size: _symbol(environment, n, size) for n, size in enumerate(changing)}
    translation = Translation({symbol.node.expr: size for size, symbol in symbols.items()})
    try:
        with torch.inference_mode(False), torch.no_grad():
            with FakeTensorMode(allow_fallback_kernels=False, shape_env=environment):
                tensors = [_fake(leaf, symbols) for leaf in leaves if isinstance(leaf, Described)]
            module = make_fx(call, tracing_mode="symbolic" if changing else "fake")(
                *tensors, *symbols.values()
            )
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise Error(f"its decomposition cannot be traced: {reason}") from None
    module.graph.eliminate_dead_code()
    for guard in environment.guards if environment else ():
        translation.follow(guard.expr)
    facts: dict[fx.Node, Any] = {}
    for node in module.graph.nodes:
        facts[node] = translation.of_node(node, facts) if changing else describe(node.meta.get("val"))
    return Decomposition(module, facts, translation.conditions)


def _changing_sizes(op: torch._ops.OpOverload, leaves: tuple) -> list[Size]:
    tensors = [leaf for leaf in leaves if isinstance(leaf, Described)]
    for leaf in leaves:
        if isinstance(leaf, Formula):
            raise Undecided(f"the number {leaf}", leaf.dims)
    if "as_strided" in op.name() and (dims := sizes.dims_of([(x.shape, x.strides) for x in tensors])):
        raise Undecided("a layout", dims)
    found = [*(size for x in tensors for size in x.shape), *leaves]
    return list(dict.fromkeys(size for size in found if isinstance(size, Size)))


def _symbol(environment: ShapeEnv, number: int, size: Size) -> torch.SymInt:
    """Nothing is assumed of it without a guard."""
    usual, source = sizes.usual(size), ConstantSource(f"size{number}")
    expression = environment.create_unspecified_symbol(usual, source, DimDynamic.DYNAMIC)
    symbol = environment.create_symintnode(expression, hint=usual)
    if usual >= 0:
        torch._check(symbol >= min(max(sizes.bounds(size)[0], 0), usual, 2))
    return symbol


def _definition(op: torch._ops.OpOverload) -> Callable[..., Any]:
    if found := _table().get(op):
        return found
    if op._can_decompose():
        return op.decompose
    raise Error("it has no kernel")


@functools.cache
def _table() -> dict[torch._ops.OpOverload, Callable[..., Any]]:
    return {**decomposition_table, **core_aten_decompositions()}


def _fake(x: Described, symbols: dict[Any, torch.SymInt]) -> torch.Tensor:
    if not sizes.is_fixed((x.shape, x.strides)):
        # Only the as_strided family gives values that depend on a layout.
        shape, order = [symbols.get(size, size) for size in x.shape], Layout(x.shape, x.strides).order
        return torch.empty_permuted(shape, order, dtype=x.torch_dtype, device=x.device)
    reach = sum(max(size - 1, 0) * stride for size, stride in zip(x.shape, x.strides))
    storage = torch.empty(x.offset + reach + 1, dtype=x.torch_dtype, device=x.device)
    return storage.as_strided(x.shape, x.strides, x.offset).detach()
