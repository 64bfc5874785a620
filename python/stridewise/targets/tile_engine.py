"""What a template may know about hardware that copies whole tiles, and about the signals that order them."""

import abc
from collections.abc import Sequence
from typing import ClassVar

from mlir import ir


class TileEngine(abc.ABC):
    """One thread starts the copy of a tile into a `TilePipeline`'s slabs, for a whole cluster of workgroups.

    A signal lies in shared memory. It ends a round once it has had all its arrivals, and all the bytes that
    it was told to expect. Elements outside a `TileMap` read as zero.
    """

    signal_bytes: ClassVar[int]

    @abc.abstractmethod
    def map_attributes(self) -> ir.DictAttr:
        """For the kernel's parameter that holds a `TileMap`."""

    @abc.abstractmethod
    def kernel_attributes(self, cluster: int) -> dict[str, ir.Attribute]:
        """For a kernel with one workgroup on a compute unit, and this many neighbours in a cluster."""

    @abc.abstractmethod
    def make_signal(self, signal: ir.Value, arrivals: int) -> None: ...

    @abc.abstractmethod
    def meet(self) -> None:
        """Waits for every thread of the cluster, and shows them the signals made so far."""

    @abc.abstractmethod
    def part(self) -> None:
        """Waits for every thread of the cluster, and for all their arrivals at signals."""

    @abc.abstractmethod
    def arrive(self, signal: ir.Value, member: ir.Value, wanted: ir.Value) -> None:
        """If `wanted`, arrives at that member's copy of the signal."""

    @abc.abstractmethod
    def expect(self, signal: ir.Value, nbytes: int) -> None:
        """Arrives, and holds the round open for these bytes."""

    @abc.abstractmethod
    def wait(self, signal: ir.Value, parity: ir.Value) -> None:
        """Until a round of this parity has ended. A new signal has just ended an odd one."""

    @abc.abstractmethod
    def copy(
        self, slab: ir.Value, tiles: ir.Value, corner: Sequence[ir.Value], signal: ir.Value, members: int
    ) -> None:
        """With more members than one, each of the cluster's gets the tile, at the same place and signal."""

    @abc.abstractmethod
    def take_role(self, multiplies: bool) -> None:
        """Moves registers from the team that copies to the two that multiply."""
