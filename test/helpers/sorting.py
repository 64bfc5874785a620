"""What sorts and scatters should give."""

import numpy as np

COMBINERS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def stable_argsort(x, axis, descending):
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def put_one_by_one(x, indices, values, axis, reduce):
    result, size = x.copy(), x.shape[axis]
    indices = np.broadcast_to(indices, values.shape)
    for at in np.ndindex(values.shape):
        if -size <= (index := int(indices[at])) < size:
            to = (*at[:axis], index, *at[axis + 1 :])
            result[to] = COMBINERS[reduce](result[to], values[at]) if reduce else values[at]
    return result
