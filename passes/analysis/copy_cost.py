"""The cost rule for copies. A contraction reads each element many times, so it needs cheap, wide loads."""

import math

from mlir import ir

from stridewise.dialects import ops, views
from stridewise.dialects.layout import Layout
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.passes.analysis import windows
from stridewise.support import dtypes, sizes
from stridewise.support.sizes import greatest, usual

# From this many uses of each element on, gathering it once costs less than doing so for every tile.
_USES_THAT_REPAY_A_COPY = 512
# From this many products on, a convolution's weight is worth packing in every run.
_FEWEST_CONV_PRODUCTS = 1 << 22
_SMALLEST_NARROWED_INPUT = 1 << 16
# A smaller convolution takes about as long as the copy's launch would.
_FEWEST_CONV_RESULTS = 1 << 16
# Over an image's few channels, a copy would have to add zeros, and repays that only in a longer sum.
_LONGEST_GATHERED_SUM = 128
# A matmul's factor is packed from so many uses on, if the whole has so many products that launches are cheap.
_USES_THAT_REPAY_PACKING, _FEWEST_PACKED_PRODUCTS = 128, 1 << 27


def repays_a_copy(op: ops.Contraction, position: int = 0) -> bool:
    """Whether narrow loads of an operand would cost more than a launch that rearranges it."""
    if isinstance(op, ops.Matmul):
        return usual(shape_of(op.result)[-1 - position]) >= _USES_THAT_REPAY_A_COPY
    if isinstance(op, ops.Attention):
        return usual(op.scores_shape[-2 if position else -1]) >= _USES_THAT_REPAY_A_COPY
    if position == 1:
        depth = math.prod(shape_of(op.operands[1])[1:])
        return usual(layout_of(op.result).size * depth) >= _FEWEST_CONV_PRODUCTS
    # Where sizes change, a launch too many costs the small ones far less than narrow loads cost the large.
    large = greatest(layout_of(op.result).size) >= _FEWEST_CONV_RESULTS
    # Convolutions of one tensor share its copy.
    convs = [use.owner for use in op.input.uses if isinstance(use.owner, ops.Conv) and not use.operand_number]
    return large and _gathered_uses(op) > 0 and sum(map(_gathered_uses, convs)) >= _USES_THAT_REPAY_A_COPY


def _gathered_uses(conv: ops.Conv) -> int:
    """How often it multiplies each element of its input, or 0 if it does as well without a copy."""
    filters, channels, *window = usual(shape_of(conv.operands[1]))
    is_short = channels < 8 and channels * math.prod(window) <= _LONGEST_GATHERED_SUM
    return 0 if is_short or windows.is_direct(conv) else filters // conv.groups * math.prod(window)


def repays_packing(op: ops.Matmul, position: int) -> bool:
    """Whether a factor that is contiguous, but not in whole vectors, should first be copied into some."""
    shape = usual(shape_of(op.result))
    products = math.prod(shape) * usual(shape_of(op.input)[-1])
    repeats = (
        shape[axis] for axis in layout_of(op.operands[position]).repeated_axes if axis < len(shape) - 2
    )
    return (
        shape[-1 - position] * math.prod(repeats) >= _USES_THAT_REPAY_PACKING
        and products >= _FEWEST_PACKED_PRODUCTS
    )


def summed_axis(op: ops.Matmul, position: int) -> int:
    return len(shape_of(op.result)) - 1 - position


def elements_in_a_vector(op: ops.Matmul) -> int:
    """Wider elements count as the 16-bit ones that `precision` makes of them."""
    return 16 if dtype_of(op.input).itemsize == 1 else 8


def loads_widely(op: ops.Matmul, position: int, layout: Layout) -> bool:
    """For a factor in this layout. Bytes must lie along K, since no instruction transposes them."""
    axes = (
        [summed_axis(op, position)]
        if dtype_of(op.input).itemsize == 1
        else [layout.rank - 2, layout.rank - 1]
    )
    return any(layout.aligned_run(axis) % elements_in_a_vector(op) == 0 for axis in axes)


def copy_pays(copy: ops.Contiguous) -> bool:
    for reader, position in views.readers(copy.result):
        if isinstance(reader, ops.Matmul) and _is_packed(reader, position):
            uncopied = views.derive(views.trace(reader.operands[position])[1], layout_of(copy.input))
            if uncopied and not loads_widely(reader, position, uncopied):
                return True
        if ops.is_factor(reader, position) and repays_a_copy(reader, position):
            if isinstance(reader, ops.Conv) and position == 1:
                return True
            operand = reader.operands[position]
            uncopied = views.derive(views.trace(operand)[1], layout_of(copy.input))
            wide = slice(1, 2) if isinstance(reader, ops.Conv) else slice(-2, None)
            scattered = 1 not in uncopied.strides[wide] if uncopied else isinstance(reader, ops.Conv)
            if scattered and 1 in layout_of(operand).strides[wide]:
                return True
    return False


def _narrows_an_input(cast: ops.Cast) -> bool:
    """As autocast does to each weight. Tiles that need converting cannot be copied asynchronously."""
    narrows = dtype_of(cast.input) == dtypes.F32 and dtypes.is_half(cast.dtype)
    is_large = usual(layout_of(cast.result).size) >= _SMALLEST_NARROWED_INPUT
    return narrows and is_large and isinstance(views.storage(cast.input), ir.BlockArgument)


def is_free_in_loads(op: ir.OpView) -> bool:
    """Whether a contraction should compute an op as it loads, rather than read its stored result."""
    if isinstance(op, ops.Binary) and op.kind in ("multiply", "bitwise_xor"):
        return any(views.uniform_constant(operand) is not None for operand in op.operands)
    if isinstance(op, ops.Pad):
        # Channels and matrices are padded for the sake of wide loads, which only the stored result allows.
        readers = views.readers(op.result)
        return not any(
            _is_packed(r, at) and _realigns(op, elements_in_a_vector(r))
            if isinstance(r, ops.Matmul)
            else isinstance(r, ops.Conv) and (at == 1 or usual(op.high[1:2]) > (0,)) and repays_a_copy(r, at)
            for r, at in readers
        )
    if isinstance(op, ops.Cast):
        if _narrows_an_input(op):
            return not any(ops.is_factor(*read) and repays_a_copy(*read) for read in views.readers(op.result))
        # Quantising in the loads would have them read several times the bytes.
        return not dtypes.is_code(op.dtype) or dtype_of(op.input).itemsize == 1
    return isinstance(op, ops.Contiguous) and not copy_pays(op)


def _realigns(pad: ops.Pad, vector: int) -> bool:
    """Otherwise whole vectors of the result are either zeros or whole vectors of the operand."""
    inner = layout_of(pad.result).order[-1]
    return sizes.gcd(layout_of(pad.input).aligned_run(inner), pad.low[inner]) % vector != 0


def _is_packed(op: ops.Matmul, position: int) -> bool:
    return repays_packing(op, position) and loads_widely(op, position, layout_of(op.operands[position]))
