"""Importing this registers the operators."""

from stridewise.frontends.aten.operators import (  # noqa: F401
    creation,
    elementwise,
    indexing,
    movement,
    normalization,
    products,
    reductions,
    transformers,
    windows,
)
