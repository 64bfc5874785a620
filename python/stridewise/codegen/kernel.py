"""From one fused function to machine code: picks its template, lowers it, and runs the back end."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mlir import ir, passmanager
from mlir.dialects import func, gpu, llvm

from stridewise.codegen import schedules, variants
from stridewise.codegen.emit.builder import KernelBuilder
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.stored_size import StoredSize
from stridewise.codegen.templates.attention.kernel import emit_attention
from stridewise.codegen.templates.gemm.kernel import emit_gemm, has_a_halo
from stridewise.codegen.templates.pointwise import emit_pointwise
from stridewise.codegen.templates.recurrence import emit_recurrence
from stridewise.codegen.templates.rows.kernel import emit_rows
from stridewise.codegen.templates.rows.scan import emit_scan
from stridewise.codegen.templates.segments import emit_search, emit_segment_reduce
from stridewise.codegen.templates.sorting import emit_sort
from stridewise.codegen.templates.window.kernel import emit_window
from stridewise.codegen.variants import DEFAULT, Choice
from stridewise.dialects import module as modules
from stridewise.dialects import narrowing, ops, ranges
from stridewise.errors import Error
from stridewise.passes.analysis import windows
from stridewise.runtime.plan import SizeParameter, TileMap, Variant
from stridewise.support import size_text, sizes
from stridewise.targets.target import Target

_MOST_ATTEMPTS = 6


@dataclass(frozen=True)
class CompiledKernel:
    """Changing sizes are text here, which the cache can hold."""

    blocks: int | str
    threads: int
    # What the target's linker takes, or the text of the stage that was asked for.
    code: bytes
    bitcode: bytes = b""
    dynamic_shared_bytes: int = 0
    # The fields of each `TileMap`, which the cache gives back as plain tuples.
    tile_maps: Sequence[Sequence[Any]] = ()
    # At the "gpu" stage: the schedules that it may get, spelled out, starting with its own.
    schedules: Sequence[str] = ()

    # The kind and the size of each.
    parameters: Sequence[Sequence[Any]] = ()
    conditions: Sequence[str] = ()
    # The fields of a `Choice` for itself and for each variant that it calls for, in the order to try them.
    choices: Sequence[Sequence[Any]] = ()

    def as_variant(self, name: str, dims: Mapping[str, sizes.Dim]) -> Variant:
        def parsed(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return tuple(map(parsed, x))
            return size_text.parse_size(x, dims) if isinstance(x, str) else x

        return Variant(
            name,
            (parsed(self.blocks), 1, 1),
            (self.threads, 1, 1),
            self.dynamic_shared_bytes,
            tuple(TileMap(*parsed(fields)) for fields in self.tile_maps),
            tuple(SizeParameter(kind, parsed(size)) for kind, size in self.parameters),
            tuple(size_text.parse_condition(text, dims) for text in self.conditions),
        )


def compile_kernel(
    function: func.FuncOp, target: Target, stage: str | None = None, choice: Choice = DEFAULT
) -> CompiledKernel:
    """A `stage` of "gpu", "rocdl", "llvm" or "asm" stops there, and gives that text as the code.

    Templates only estimate registers, so a schedule whose machine code spills gives way to the next.
    """
    function.context.load_all_available_dialects()
    # Once for all attempts: an aligned function no longer shows what was assumed.
    alignment = _align(function, choice)
    attempts = [_attempt(function, target, stage, choice, alignment, 0)]
    while any(attempts[-1].spills) and len(attempts) < min(attempts[0].schedules, _MOST_ATTEMPTS):
        attempts.append(_attempt(function, target, stage, choice, alignment, len(attempts)))
    return min(attempts, key=lambda attempt: attempt.spills).kernel


class _Attempt(NamedTuple):
    kernel: CompiledKernel
    # As `Backend.spills` counts them.
    spills: tuple[int, int]
    # How many the template offered.
    schedules: int


def _align(function: func.FuncOp, choice: Choice) -> list[sizes.Truth]:
    """The conditions for whole vectors. If this is the variant for those, the function now assumes them."""
    with function.context, ir.Location.unknown():
        dims = ranges.dims_in(function)
        aligned = variants.aligned_dims(function) if dims and not StoredSize.of(function) else {}
        if choice.is_aligned:
            ranges.substitute_in(function, sizes.Point(aligned))
    return [sizes.equal(dim % aligned[dim.name].multiple_of, 0) for dim in dims if dim.name in aligned]


def _attempt(
    function: func.FuncOp,
    target: Target,
    stage: str | None,
    choice: Choice,
    alignment: Sequence[sizes.Truth],
    rank: int,
) -> _Attempt:
    with function.context, ir.Location.unknown():
        name, dims = function.sym_name.value + choice.suffix, ranges.dims_in(function)
        # Where the host does not know the size, it can neither describe a tile map nor choose a variant.
        stored = StoredSize.of(function)
        target = replace(target, tma=None) if stored else target
        module = ir.Module.create()
        container = gpu.GPUModuleOp(f"{name}_module", ip=ir.InsertionPoint(module.body))
        with ir.InsertionPoint(container.bodyRegion.blocks.append()):
            builder = KernelBuilder(
                name,
                target,
                len(function.arguments),
                # The status follows the results.
                len(function.type.results) + bool(narrowing.status_entries(function)),
                modules.constant_arguments(function),
                modules.overwritten_arguments(function),
                choice.has_wide_indices,
                stored,
            )
        with builder.body():
            fused = FusedFunction(function, builder, choice.option, rank)
            _template(fused)(fused)
            fused.finish()
        # A template that was never asked must not pass over a pinned schedule.
        offered = fused.schedules or schedules.choose(function, [], target.name)

        conditions = [*(alignment if choice.is_aligned else ()), *fused.conditions, *builder.conditions]
        is_last = not (choice.option or choice.has_wide_indices or stored)
        options = reversed(range(fused.option_count)) if is_last else ()
        choices = [Choice(option, choice.is_aligned) for option in options] or [choice]
        if choice == DEFAULT:
            # An index's range need not be widest at the largest sizes, hence the margin.
            is_huge = variants.largest_sizes(dims)(builder.greatest_narrowed) >> 30
            choices = (
                [Choice(is_aligned=True)] * bool(alignment)
                + choices
                + [Choice(has_wide_indices=True)] * bool(is_huge)
            )

        def finished(code: str | bytes, bitcode: bytes = b"") -> _Attempt:
            kernel = CompiledKernel(
                _spelled(builder.blocks),
                builder.threads,
                code.encode() if isinstance(code, str) else code,
                bitcode,
                builder.dynamic_shared_bytes,
                _spelled(builder.tile_maps),
                tuple(map(schedules.spell, offered)) if stage == "gpu" else (),
                _spelled(builder.parameters),
                tuple(str(each) for each in conditions if not sizes.known(each)),
                tuple(choices),
            )
            vector, scalar = target.backend.spills(code) if stage in (None, "asm") else (0, 0)
            # Sizes that change fill scalar registers under any tiling.
            is_curable = not dims or fused.can_be_lightened
            return _Attempt(kernel, (vector, scalar * is_curable), fused.schedule_count)

        if stage == "gpu":
            return finished(str(container))
        lower(module, target)
        if stage == "rocdl":
            return finished(str(container))
        optimized = target.backend.optimize(llvm.translate_module_to_llvmir(container.operation), target.name)
    if stage == "llvm":
        return finished(str(optimized))
    if stage == "asm":
        return finished(target.backend.assembly(optimized, target.name))
    # Before the back end runs, which rewrites the module.
    bitcode = optimized.as_bitcode()
    return finished(target.backend.object_code(optimized, target.name), bitcode)


def _spelled(x: Any) -> Any:
    return (
        tuple(map(_spelled, x)) if isinstance(x, list | tuple) else str(x) if isinstance(x, sizes.Size) else x
    )


def _template(fused: FusedFunction) -> Callable[[FusedFunction], None]:
    anchor = fused.anchors[0] if fused.anchors else None
    if isinstance(anchor, ops.Conv) and windows.is_direct(anchor):
        return emit_gemm if windows.repays_a_halo(anchor) and has_a_halo(fused) else emit_window
    templates = {
        ops.Attention: emit_attention,
        ops.Contraction: emit_gemm,
        ops.RowOp: emit_rows,
        ops.Scan: emit_scan,
        ops.Pool: emit_window,
        ops.Recurrence: emit_recurrence,
        ops.Sort: emit_sort,
        ops.Search: emit_search,
        ops.SegmentReduce: emit_segment_reduce,
    }
    return next((emit for kind, emit in templates.items() if isinstance(anchor, kind)), emit_pointwise)


def lower(module: ir.Module, target: Target) -> None:
    pipeline = target.backend.lowering.replace("CHIP", target.name)
    manager = passmanager.PassManager.parse(
        f"builtin.module(gpu.module({pipeline},reconcile-unrealized-casts))"
    )
    # Once is enough to keep bad IR from the translation.
    manager.enable_verifier(False)
    try:
        manager.run(module.operation)
        module.operation.verify()
    except ir.MLIRError as error:
        raise modules.from_diagnostics(error) from None
    # Translating an op that was left unlowered would crash.
    for function in module.body.operations[0].regions[0].blocks[0].operations:
        for block in function.regions[0].blocks if function.regions else ():
            for op in block.operations:
                if op.operation.name.partition(".")[0] not in ("llvm", "rocdl", "nvvm"):
                    raise Error(f"{op.operation.name} was not lowered for {target.name}")
