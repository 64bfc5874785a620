"""A plan as text for people to read."""

from collections.abc import Sequence

from stridewise.runtime.plan import CHECK_BYTES, Buffer, Plan, Space, Variant
from stridewise.support.size_text import spell_range
from stridewise.support.sizes import Truth

_LONGEST_CONDITION = 64


def listing(plan: Plan) -> str:
    input_names = list(plan.inputs)

    def place(buffer: Buffer) -> str:
        if buffer.space is Space.INPUT:
            return f'input "{input_names[buffer.position]}"'
        if buffer.space is Space.RESULT:
            return f"result {buffer.position}"
        if buffer.space is Space.ARENA and plan.dims:
            return f"arena buffer {buffer.position}"
        return f"{buffer.space.value}+{buffer.position}"

    lines = [
        f"program for {plan.target}: {plan.constants.nbytes:,} bytes of constants, "
        f"{plan.arena_bytes:,} bytes of arena{' at the usual sizes' if plan.dims else ''}"
    ]
    lines += [f'dimension "{dim.name}": {spell_range(dim)}' for dim in plan.dims]
    lines += [f"requires {condition}, or else {reason}" for condition, reason in plan.requirements]
    lines += [f'input "{name}": {spec}' for name, spec in plan.inputs.items()]
    loops = {loop.first: loop for loop in plan.loops}
    for position, launch in enumerate(plan.launches):
        if loop := loops.get(position):
            lines.append(f"loop of {loop.steps} steps, over the launches that follow: {len(loop.moves)}")
        for n, variant in enumerate(launch.every_variant):
            serves = f", {when(variant, launch.variants)}" if launch.variants[1:] else ""
            lead = "    or" if n else "launch"
            lines.append(f"{lead} {variant.kernel}: grid {variant.grid}, block {variant.block}{serves}")
        for argument in launch.arguments:
            access = "writes" if argument.written else "reads "
            offset = f" from byte {argument.offset}" if argument.offset != 0 else ""
            lines.append(f"  {access} {place(argument.buffer)}{offset}: {argument.spec}")
    lines += [f"check at status+{n * CHECK_BYTES}: {check.message}" for n, check in enumerate(plan.checks)]
    for name, output in plan.outputs.items():
        offset = f" from element {output.offset}" if output.offset != 0 else ""
        lines.append(f'output "{name}": {output.spec}, in {place(output.buffer)}{offset}')
    return "\n".join(lines)


def when(variant: Variant, variants: Sequence[Variant]) -> str:
    """The sizes that it serves, in words."""
    if not variant.conditions:
        return "otherwise"
    return f"{'if' if variant == variants[0] else 'else if'} {' and '.join(map(_brief, variant.conditions))}"


def _brief(condition: Truth) -> str:
    """That a kernel's indices fit in 32 bits takes a term for each."""
    text = str(condition)
    return (
        text if len(text) <= _LONGEST_CONDITION else f"{text[:20].rstrip()} ... {' '.join(text.split()[-2:])}"
    )
