"""Two of PyTorch's own writes leave a weight's version as it was: a fused optimizer's and a batchnorm's."""

import functools
import gc
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.optimizer import register_optimizer_step_post_hook


class UncountedWrites:
    """Tells whether there has been one to any of the weights that it was given to watch."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._has_batchnorm = any("batch_norm" in str(node.target) for node in module.graph.nodes)
        self._weights: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._were_stepped = False
        # Each batchnorm's count of the batches that it has trained on, and that tensor's version.
        self._counts: list[tuple[torch.Tensor, int]] = []
        _watchers().add(self)

    def watch(self, weights: Iterable[torch.Tensor]) -> None:
        given = {id(x): x for x in weights}
        self._weights.update(given)
        if self._has_batchnorm:
            # Nothing leads from a buffer to its module.
            layers = (vars(each) for each in gc.get_objects() if issubclass(type(each), _BatchNorm))
            buffers = (each.get("_buffers", {}) for each in layers)
            counts = (x.get("num_batches_tracked") for x in buffers if id(x.get("running_mean")) in given)
            self._counts += [(x, x._version) for x in counts if x is not None and not x.is_inference()]

    def have_happened(self) -> bool:
        return self._were_stepped or any(count._version != version for count, version in self._counts)

    def note_step(self, parameters: Iterable[torch.Tensor]) -> None:
        self._were_stepped = self._were_stepped or any(id(x) in self._weights for x in parameters)


@functools.cache
def _watchers() -> weakref.WeakSet[UncountedWrites]:
    register_optimizer_step_post_hook(_after_a_step)
    return weakref.WeakSet()


def _after_a_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if fused := [group for group in optimizer.param_groups if group.get("fused")]:
        _note_step(fused)


# The step itself may be compiled.
@torch.compiler.disable
def _note_step(groups: list[dict[str, Any]]) -> None:
    stepped = [x for group in groups for x in group["params"] if x.grad is not None]
    for watcher in list(_watchers()):
        watcher.note_step(stepped)
