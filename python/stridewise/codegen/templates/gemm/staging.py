"""Whether a factor can be copied into its tiles, rather than pass through registers."""

from typing import NamedTuple

from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.templates.mainloop.loop import Tiling
from stridewise.codegen.templates.mainloop.stagers import can_be_copied
from stridewise.codegen.templates.mainloop.tiles import Factor

# A transposed tile is made of panels with this many of the factor's rows.
_PANEL = 64


class Staging(NamedTuple):
    copies: bool
    # Whether it can instead be copied as it lies, with K down the tile's rows.
    copies_transposed: bool

    @staticmethod
    def of(fused: FusedFunction, factor: Factor, operand: str) -> "Staging":
        return fused.builder.once((Staging, factor), lambda: Staging._find(fused, factor, operand))

    @staticmethod
    def _find(fused: FusedFunction, factor: Factor, operand: str) -> "Staging":
        target = fused.builder.target
        if target.async_copy is None:
            return Staging(False, False)
        instruction = target.instruction(operand)
        copies = can_be_copied(fused, factor, instruction.operand)
        if copies or not instruction.read_transposed:
            return Staging(copies, False)
        return Staging(False, can_be_copied(fused, factor.transposed(), instruction.operand))

    def is_transposed(self, tiling: Tiling, rows: int) -> bool:
        """For a tile with so many of the factor's rows."""
        return self.copies_transposed and tiling.stager != "registers" and rows % _PANEL == 0

    def is_copied(self, tiling: Tiling, rows: int) -> bool:
        return (self.copies and tiling.stager != "registers") or self.is_transposed(tiling, rows)
