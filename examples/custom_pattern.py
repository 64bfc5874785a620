"""A rewrite pattern of your own: merges a low-rank adapter (LoRA) into the weight that it corrects.

    python examples/custom_pattern.py                                 # on a small layer, built here
    stridewise verify model.onnx --load examples/custom_pattern.py    # on a model of yours

docs/patterns.md is the tutorial.
"""

import numpy as np

import stridewise as sw


def as_projection(value: sw.Tensor) -> tuple[sw.Tensor, sw.Tensor] | None:
    """The x and the constant W of `x @ W`, if that is the value and only one op needs it."""
    product = value.producer
    if not product or product.name != "matmul" or len(value.users) != 1 or value.is_output:
        return None
    x, weight = product.operands
    # The weight is broadcast along any batch, and is then no constant if the batch's size changes.
    if (view := weight.producer) and view.name == "broadcast" and view.operands[0].shape == weight.shape[-2:]:
        weight = view.operands[0]
    return (x, weight) if weight.constant is not None else None


@sw.pattern("add")
def merge_adapter(g: sw.Builder, op: sw.Op) -> sw.Tensor | None:
    """x @ W + (x @ A) @ B is x @ (W + A @ B), and the compiler evaluates the new weight only once."""
    for base, correction in (op.operands, op.operands[::-1]):
        direct, up = as_projection(base), as_projection(correction)
        down = up and as_projection(up[0])
        if direct and up and down and down[0] == direct[0]:
            (x, w), a, b = direct, down[1], up[1]
            return g.layout_like(g.matmul(x, w + g.matmul(a, b)), op.result)
    return None


def main() -> None:
    rng = np.random.default_rng(0)
    x, w, a, b = (rng.standard_normal(shape, np.float32) for shape in [(8, 64), (64, 64), (64, 4), (4, 64)])
    g = sw.Graph()
    tokens = g.input("x", x.shape)
    g.output("y", g.matmul(tokens, w) + g.matmul(g.matmul(tokens, a), b))

    expected = x @ w + x @ a @ b
    for title, patterns in [("without the pattern", []), ("with the pattern", [merge_adapter])]:
        program = sw.compile(g, patterns=patterns)
        error = np.linalg.norm(program.run({"x": x})["y"] - expected) / np.linalg.norm(expected)
        print(f"{title:<20} launches: {len(program.launches)}, relative error: {error:.1e}")


if __name__ == "__main__":
    main()
