"""What the commands say about `--precision`: where it spoils a result, and each quantised layer's error."""

import shlex
from collections.abc import Mapping
from typing import Any

from stridewise.cli import console, flags
from stridewise.runtime.program import Program


def show_layer_errors(program: Program) -> None:
    if errors := program.layer_errors:
        lines = (f"  {error:.2e}  {name}" for name, error in sorted(errors, key=lambda each: -each[1]))
        console.report("\n".join(["relative error of each quantised layer, the largest first:", *lines]))


def explain_loss(model: str, keywords: Mapping[str, Any], feeds: Mapping[str, Any], tolerance: float) -> bool:
    """Whether narrowing alone takes the results beyond the tolerance. If so, it says where, and the cure."""
    if keywords.get("precision") not in ("f16", "bf16"):
        return False
    # Imported here, since running a saved program must not load MLIR.
    from stridewise import api
    from stridewise.frontends.reader import read_model
    from stridewise.passes.narrow_precision import narrow_precision
    from stridewise.passes.pipeline import run_passes
    from stridewise.tools.precision_loss import find_loss

    options = flags.pass_keywords(keywords)
    samples = options.pop("calibration", [])
    passes = api.pipeline(**options)
    module = read_model(model, **{key: keywords.get(key) for key in ("shapes", "dims", "input_strides")})
    run_passes(module, passes[: [each.run for each in passes].index(narrow_precision)])
    loss = find_loss(module, feeds, keywords["precision"], keywords.get("keep_f32", ()), samples, tolerance)
    if loss is None:
        return False
    console.show(f'node "{loss.node.name}" ({loss.node.op_type}) {loss.what}')
    if not loss.remaining_error < loss.error:
        console.show("no --keep-f32 was found that helps")
        return True
    verdict = "cures it" if loss.remaining_error <= tolerance else "does not cure it, but helps"
    console.show(f"this {verdict}, with a relative error of {loss.remaining_error:.1e} by the interpreter:")
    console.show(f"  --keep-f32={shlex.quote(','.join(loss.keep_f32))}")
    return True
