"""One packed copy of each constant, for all the programs of a session."""

import weakref
from collections.abc import Mapping

import numpy as np
from mlir import ir

from stridewise.codegen.compilation.assemble import ConstantPacker, constant_bytes
from stridewise.dialects import ops, views
from stridewise.dialects.weight_files import digest_of
from stridewise.runtime.host_arrays import aligned_bytes
from stridewise.runtime.shared_constant import SharedConstant
from stridewise.support import cache


class Weights:
    def __init__(self) -> None:
        # A recipe is the ops that compute a constant. One that is known costs no reading of the weights.
        self._by_recipe: weakref.WeakValueDictionary[str, SharedConstant] = weakref.WeakValueDictionary()
        # Another shape may reach the same bytes by other ops.
        self._by_content: weakref.WeakValueDictionary[str, SharedConstant] = weakref.WeakValueDictionary()
        self._digests: weakref.WeakKeyDictionary[SharedConstant, str] = weakref.WeakKeyDictionary()

    def share(self, constants: Mapping[int, ir.Value]) -> dict[int, SharedConstant]:
        packer, shared = ConstantPacker(), {}
        recipes: dict[ir.Value, str] = {}
        for position, value in constants.items():
            recipe = _recipe(value, recipes)
            constant = self._by_recipe.get(recipe)
            if constant is None:
                image = aligned_bytes(constant_bytes(value))
                packer.pack(value, image)
                constant = self.hold(image)
            shared[position] = self._by_recipe[recipe] = constant
        return shared

    def hold(self, image: np.ndarray) -> SharedConstant:
        digest = cache.digest(digest_of(image))
        constant = self._by_content.setdefault(digest, SharedConstant(image))
        self._digests[constant] = digest
        return constant

    def find(self, digest: str) -> SharedConstant | None:
        return self._by_content.get(digest)

    def digest(self, constant: SharedConstant) -> str:
        return self._digests[constant]


def _recipe(value: ir.Value, known: dict[ir.Value, str]) -> str:
    for op in (each.owner for each in views.unknown_behind(value, known)):
        details = np.asarray(op.value).tobytes() if isinstance(op, ops.Constant) else repr(op.parameters)
        operands = (known[operand] for operand in op.operands)
        known[op.result] = cache.digest(op.OPERATION_NAME, str(op.result.type), details, *operands)
    return known[value]
