"""A compiled decoder: its two programs, what they take and give, and its form in a .swx file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stridewise.errors import Error, quoted
from stridewise.runtime import file_format
from stridewise.runtime.bundle import CHOOSING_PREFILL, Bundle, Member
from stridewise.runtime.cubin import with_cubin
from stridewise.runtime.executable import Executable
from stridewise.runtime.file_header import Json, count, typed
from stridewise.runtime.plan import Plan, TensorSpec
from stridewise.support import dtypes

# The dimensions: how many tokens are cached, and how many are new.
PAST, NEW = "past", "new"
# Every other input is a cache. The prefill takes only the tokens.
TOKENS, POSITION, SAMPLING, KEY = "(tokens)", "(position)", "(temperature, top_k, top_p)", "(key)"
STEP_INPUTS = {
    TOKENS: TensorSpec(dtypes.I32, (1,), (1,)),
    POSITION: TensorSpec(dtypes.I32, (1,), (1,)),
    SAMPLING: TensorSpec(dtypes.F32, (3,), (1,)),
    KEY: TensorSpec(dtypes.BY_NAME["u64"], (1,), (1,)),
}
# The step's outputs besides the caches: for each way to choose, the next step's token and its position.
LIKELIEST, DRAWN = ((f"({way} token)", f"({way} position)") for way in ("likeliest", "drawn"))
# What stands for a token where the logits give no chances.
NO_TOKEN = -1


@dataclass(frozen=True)
class Decoder:
    # Takes one token, caches it, and chooses the next. It reads its position from the device.
    step: Executable
    # The same for any number of tokens. It only caches them if the model's head takes one token at a time,
    # and there is none if the whole model does.
    prefill: Executable | None
    max_length: int
    vocabulary: int
    stop: Sequence[int]

    @property
    def programs(self) -> list[Executable]:
        return [self.step, *([self.prefill] if self.prefill else [])]

    @property
    def facts(self) -> Json:
        facts = {"max_length": self.max_length, "vocabulary": self.vocabulary, "stop": list(self.stop)}
        return facts | ({CHOOSING_PREFILL: True} if self.prefill and chooses(self.prefill.plan) else {})

    @staticmethod
    def of(programs: Sequence[Executable], facts: Json) -> "Decoder":
        """Raises KeyError, TypeError or ValueError if they do not fit together."""
        step, *others = programs
        if len(others) > 1:
            raise ValueError("it has more programs than a step and a prefill")
        prefill = others[0] if others else None
        for plan in step.plans:
            _check_step(plan, step.plan)
        if prefill and [_caches(x) for x in prefill.plans] != [_caches(x) for x in step.plans]:
            raise ValueError("its programs have different caches")
        for plan in prefill.plans if prefill else ():
            _check_prefill(plan)
        stop = [typed(token, int) for token in facts["stop"]]
        return Decoder(step, prefill, count(facts["max_length"]), count(facts["vocabulary"]), stop)


def caches_of(plan: Plan) -> dict[str, TensorSpec]:
    return {name: spec for name, spec in plan.inputs.items() if name not in STEP_INPUTS}


def _caches(plan: Plan) -> tuple[str, dict[str, TensorSpec]]:
    return plan.target, caches_of(plan)


def chooses(plan: Plan) -> bool:
    return LIKELIEST[0] in plan.outputs


def _has_only_choices(plan: Plan) -> bool:
    """Whether they are all of its results, so that nothing else needs memory."""
    results = [plan.outputs[name].buffer for name in (*LIKELIEST, *DRAWN) if chooses(plan)]
    is_each_one = sorted(buffer.position for buffer in results) == list(range(len(plan.result_bytes)))
    return is_each_one and set(plan.result_bytes) <= {dtypes.I32.itemsize}


def _check_prefill(plan: Plan) -> None:
    others = (name for name in STEP_INPUTS if name != TOKENS and name in plan.inputs)
    if not (_has_only_choices(plan) and all(plan.inputs[name] == STEP_INPUTS[name] for name in others)):
        raise ValueError("its prefill takes or gives other tensors than a prefill does")


def _check_step(plan: Plan, first: Plan) -> None:
    is_sound = (
        not plan.dims
        and plan.inputs == first.inputs
        and all(plan.inputs[name] == spec for name, spec in STEP_INPUTS.items())
        and chooses(plan)
        and _has_only_choices(plan)
    )
    if not is_sound:
        raise ValueError("its step takes or gives other tensors than a step does")


def write(decoder: Decoder, path: str | os.PathLike[str]) -> None:
    members = [Member(with_cubin(plan), each.shared) for each in decoder.programs for plan in each.plans]
    facts = decoder.facts | {"targets": [plan.target for plan in decoder.step.plans]}
    file_format.write(Bundle(members, generator=facts), path)


def read(path: Any, targets: Sequence[str] | None) -> Decoder:
    """With the programs for some of its chips, or for all."""
    bundle = file_format.read(path)
    if (facts := bundle.generator) is None:
        raise Error(f'"{path}" holds no generator; make one from the ONNX model, and save that')
    try:
        chips = [typed(name, str) for name in facts["targets"]]
        if absent := [name for name in targets or () if name not in chips]:
            raise Error(f'"{path}" has no kernels for "{absent[0]}"; its targets are {quoted(chips)}')
        groups = [bundle.members[n : n + len(chips)] for n in range(0, len(bundle.members), len(chips))]
        chosen = [[group[chips.index(name)] for name in targets or chips] for group in groups]
        if any(x.shared != group[0].shared for group in chosen for x in group):
            raise ValueError("its chips have different weights")
        return Decoder.of([Executable([x.plan for x in group], group[0].shared) for group in chosen], facts)
    except (LookupError, TypeError, ValueError) as error:
        reason = f"its generator is invalid ({type(error).__name__}: {error})"
        raise Error(f'"{path}" is damaged: {reason}; copy or save it again') from error
