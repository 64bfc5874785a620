"""Makes random operators into functions of a key, which is one more input of the model."""

import numpy as np
import onnx

from stridewise.frontends.onnx import ordering, schemas

# For operators that only we put into a model.
PRIVATE_DOMAIN = "stridewise"
RANDOM_OPERATORS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


def is_random(node: onnx.NodeProto) -> bool:
    return node.op_type in RANDOM_OPERATORS and not schemas.domain_of(node.domain)


def give_keys(graph: onnx.GraphProto) -> dict[str, np.random.Generator]:
    """Rewrites the graph's own random nodes, and gives the name of each key with where to draw it from.

    Those in a loop or a function are left to be refused, since every call would get the same numbers.
    """
    taken = {name for node in graph.node for name in (*ordering.names_read(node), *node.output)}
    keys = {}
    for position, node in enumerate(graph.node):
        if is_random(node):
            name = f"key {position}"
            while name in taken:
                name += "'"
            seeds = [
                int(np.float32(each.f).view(np.uint32)) for each in node.attribute if each.name == "seed"
            ]
            keys[name] = np.random.default_rng(seeds or None)
            node.domain = PRIVATE_DOMAIN
            node.input.insert(0, name)
    return keys
