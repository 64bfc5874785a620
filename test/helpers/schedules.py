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


def choosing(pick):
    """Inside, a kernel gets `pick(ranked)`, which need not be one of those that its template ranked."""
    choose = FusedFunction.choose
    return _replacing("choose", lambda fused, *options: choose(fused, Option([pick(options[0].ranked)])))


def lightened(rank):
    """Inside, a rows kernel has the loads of this rank, whether they spill or not."""
    return _replacing("heaviest_that_fits", lambda fused, loads: loads[rank])


@contextlib.contextmanager
def _replacing(name, method):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FusedFunction, name, method)
        # In this process, which has the patch, and cached apart.
        patch.setattr(library, "compile_in_workers", lambda jobs: ((job, job.run()) for job in jobs))
        patch.setattr(library, "_CACHE_KIND", f"kernels-{uuid.uuid4().hex}")
        yield
