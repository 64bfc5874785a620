"""How a factor can reach the tiles that a warpgroup multiplies."""

from typing import NamedTuple

from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.templates.mainloop.loop import Tiling
from stridewise.codegen.templates.mainloop.stagers import can_be_copied
from stridewise.codegen.templates.mainloop.tiles import Factor
from stridewise.targets.wgmma import Wgmma

# A transposed tile is made of panels with this many of the factor's rows.
_PANEL = 64


class Staging(NamedTuple):
    copies: bool
    # Whether it can instead be copied as it lies, with K down the tile's rows.
    copies_transposed: bool

    @staticmethod
    def of(fused: FusedFunction, factor: Factor, wgmma: Wgmma) -> "Staging":
        copies = can_be_copied(fused, factor, wgmma.operand)
        may_transpose = wgmma.transposes and not copies
        return Staging(copies, may_transpose and can_be_copied(fused, factor.transposed(), wgmma.operand))

    def is_transposed(self, tiling: Tiling, rows: int) -> bool:
        """For a tile with so many of the factor's rows."""
        return self.copies_transposed and tiling.stager != "registers" and rows % _PANEL == 0

    def is_copied(self, tiling: Tiling, rows: int) -> bool:
        return (self.copies and tiling.stager != "registers") or self.is_transposed(tiling, rows)
