"""Gives kernels other schedules than their templates would choose."""

import contextlib
import uuid

import pytest

from stridewise.codegen.compilation import library
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.templates.mainloop.loop import Tiling
from stridewise.codegen.variants import Option


def kind(schedule):
    return schedule.stager if isinstance(schedule, Tiling) else type(schedule).__name__.lower()


@contextlib.contextmanager
def choosing(pick):
    """Inside, a kernel gets `pick(ranked)`, which need not be one of those that its template ranked."""
    choose = FusedFunction.choose
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            FusedFunction, "choose", lambda fused, *options: choose(fused, Option([pick(options[0].ranked)]))
        )
        # In this process, which has the patch, and cached apart.
        patch.setattr(library, "compile_in_workers", lambda jobs: ((job, job.run()) for job in jobs))
        patch.setattr(library, "_CACHE_KIND", f"kernels-{uuid.uuid4().hex}")
        yield
