"""Remembers what was read from a type or an attribute, which a context keeps unchanged at one address."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from mlir import ir

T = TypeVar("T")


def remembered(read: Callable[..., T]) -> Callable[..., T]:
    # By the address's 64-bit hash: the object itself would keep its context alive, with all its constants.
    found: weakref.WeakKeyDictionary[ir.Context, dict[Any, T]] = weakref.WeakKeyDictionary()

    @functools.wraps(read)
    def remembering(uniqued: ir.Type | ir.Attribute, *others: Hashable) -> T:
        context, key = uniqued.context, (hash(uniqued), others)
        try:
            return found[context][key]
        except KeyError:
            pass
        result = found.setdefault(context, {})[key] = read(uniqued, *others)
        return result

    return remembering
