"""A persistent, warp-specialised GEMM: one workgroup stays on each compute unit, and takes tile after tile.

A producer thread keeps the stages full by TMA, running on into the next tile while two consumer warpgroups
multiply and store. If a tile needs only one of them, they ping-pong: one multiplies while the other stores.
The workgroups of a cluster take tiles of the same columns.
"""

import math
from collections.abc import Callable

from stridewise.codegen.emit.builder import banded
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import ZERO, Index, Indices, as_index, within
from stridewise.codegen.templates.gemm.problems import Problem
from stridewise.codegen.templates.gemm.tiled import TileProduct
from stridewise.codegen.templates.mainloop.loop import Tiling
from stridewise.codegen.templates.mainloop.tma_stager import Mbarriers, TmaStager
from stridewise.support import sizes

_CONSUMER_THREADS, _PRODUCER_THREADS = 256, 128
# What a consumer's thread has for its sums and the epilogue's operands.
_REGISTERS_FOR_DATA = 200


def emit_persistent(fused: FusedFunction, problem: Problem, operand: str, tiling: Tiling) -> None:
    builder, target, tma = fused.builder, fused.builder.target, fused.builder.target.tma
    assert tma
    # A cluster's tiles count as one.
    blocks = problem.blocks(tiling.rows * tiling.cluster, tiling.columns)
    tiles = math.prod(blocks)
    clusters = min(target.compute_units // tiling.cluster, sizes.greatest(tiles))
    launched = sizes.minimum(clusters, tiles) * tiling.cluster
    block, thread = builder.launch(launched, _CONSUMER_THREADS + _PRODUCER_THREADS)
    builder.annotate(tma.kernel_attributes(tiling.cluster))
    rank, tile_threads = block % tiling.cluster, tiling.waves * target.wave_size
    product = TileProduct(fused, problem, operand, tiling, thread % tile_threads)
    stager, steps = TmaStager(product.loop, rank, problem.batch), product.loop.steps
    consumers = _CONSUMER_THREADS // tile_threads
    turns = Mbarriers(builder, consumers, tiling.waves) if consumers > 1 else None

    def for_tiles(first: Index, stride: int, work: Callable[[Index, Indices], None]) -> None:
        """Gives `work` the corners of some of this workgroup's tiles, each with its place among them."""

        def visit(count: Index) -> None:
            place = count * stride + first
            number, stager.earlier = place * clusters + block // tiling.cluster, place * steps
            with builder.only_where(within(number, tiles)):
                batch, down, across = banded(
                    builder.variable(builder.emit(number), tiles), blocks, target.band
                )
                work(place, (batch, (down * tiling.cluster + rank) * tiling.rows, across * tiling.columns))

        builder.repeat(-(-tiles // (clusters * stride)), visit)

    def fetch(place: Index, corner: Indices) -> None:
        builder.repeat(steps, lambda step: stager.fill(step, *product.transfers(corner, step)))

    def compute(place: Index, corner: Indices) -> None:
        product.preload(corner, _REGISTERS_FOR_DATA - tiling.rows * tiling.columns // tile_threads)
        if turns:
            turns.wait(place - 1)
        sums = product.accumulate(stager)
        if turns:
            turns.arrive(place, rank, within(thread % target.wave_size, 1))
        sums = product.multiplier.finish(sums)
        # The last step's products lagged, and have only now ended.
        stager.release(as_index(steps))
        product.store(corner, sums)

    def produce() -> None:
        tma.reallocate_registers(consumer=False)
        with builder.only_where(within(thread - _CONSUMER_THREADS, 1)):
            for_tiles(ZERO, 1, fetch)

    def consume() -> None:
        tma.reallocate_registers(consumer=True)
        for_tiles(thread // tile_threads % consumers, consumers, compute)

    tma.cluster_barrier(relaxed=True)
    builder.await_earlier_kernels()
    builder.either(within(thread, _CONSUMER_THREADS), consume, produce)
    # A workgroup must outlast the others' arrivals at its mbarriers.
    tma.cluster_barrier(relaxed=tiling.cluster == 1)
