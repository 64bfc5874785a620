"""Times `sw.Generator` on a GPU, beside Inductor in a CUDA graph and the time to read the weights once.

Each case has a process of its own. They all prepare at once, and then take turns on the GPU.
"""

import argparse
import itertools
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import measuring
import numpy as np
import results
import torch
from llamas import InPyTorch, Llama, Weights, write_onnx
from steps import Record, attempt, interrupted_at

import stridewise as sw
from stridewise.generation.decoder import PAST, TOKENS
from stridewise.runtime import sizing
from stridewise.runtime.plan import Plan
from stridewise.tools.performance import COPY_BYTES

_TIMED_TOKENS, _CHECKED_TOKENS, _PROMPTS = 64, 16, 25
# By how many of the logits' standard deviations one of our tokens may trail PyTorch's choice.
_MOST_SHORTFALL = 0.05


class Case(NamedTuple):
    model: Llama
    bits: int
    cached: int
    # Whether it times the prompt, up to the first token, and not the tokens after it.
    is_prefill: bool = False


_TINYLLAMA, _VICUNA = Llama(22, 2048, 5632, 32, 4), Llama(32, 4096, 11008, 32, 32)
CASES = {
    "tinyllama": Case(_TINYLLAMA, 16, 1024),
    "tinyllama-8192": Case(_TINYLLAMA, 16, 8192),
    "tinyllama-4bit": Case(_TINYLLAMA, 4, 1024),
    "tinyllama-prefill": Case(_TINYLLAMA, 16, 2048, is_prefill=True),
    "vicuna": Case(_VICUNA, 16, 1024),
    "vicuna-4bit": Case(_VICUNA, 4, 1024),
}


def shortfall(ours: sw.Generator, peer: InPyTorch, ids: list[int], device: str) -> float:
    """The most that one of our tokens trails the likeliest, with PyTorch reading our text."""
    tokens = list(ours.generate(ids, max_new_tokens=_CHECKED_TOKENS, stop=()))
    logits = peer(torch.tensor(ids + tokens[:-1], device=device), 0, len(tokens)).float()
    return ((logits.amax(1) - logits[range(len(tokens)), tokens]) / logits.std(1)).max().item()


def token_milliseconds(ours: sw.Generator, ids: list[int], **options: Any) -> float:
    """The median time between two tokens, as the caller gets them."""
    tokens = ours.generate(ids, max_new_tokens=_TIMED_TOKENS, stop=(), **options)
    times = [time.perf_counter() for _ in tokens]
    return statistics.median(b - a for a, b in itertools.pairwise(times)) * 1e3


def prompt_milliseconds(ours: sw.Generator, ids: list[int]) -> float:
    times = []
    for first in range(_PROMPTS):
        started = time.perf_counter()
        next(ours.generate([first, *ids[1:]], max_new_tokens=1))
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1e3


def prefill_plan(ours: sw.Generator, tokens: int) -> Plan:
    assert ours._decoder.prefill
    plan = ours._decoder.prefill.plan
    shapes = [(tokens,) if name == TOKENS else spec.shape for name, spec in plan.inputs.items()]
    return sizing.for_shapes(plan, shapes, {PAST: 0})


def prepared(case: Case, options: argparse.Namespace) -> Callable[[], Record]:
    """Compiles and checks, and gives what times."""
    torch.set_grad_enabled(False)
    length, device = case.cached + _TIMED_TOKENS, measuring.DEVICE
    ids = np.random.default_rng(0).integers(0, case.model.vocabulary, case.cached).tolist()
    with tempfile.TemporaryDirectory() as folder:
        path = write_onnx(weights := Weights(case.model, case.bits, Path(folder)), length)
        started = time.perf_counter()
        ours = sw.Generator(path, max_length=length, target=options.target)
        row: Record = {"compile_s": time.perf_counter() - started}
    peer, step = InPyTorch(weights, length, device), None
    if not (trailing := shortfall(ours, peer, ids, device)) <= _MOST_SHORTFALL:
        raise RuntimeError(f"a token trails PyTorch's by {trailing:.2g} standard deviations")
    if case.bits == 16 and not options.no_peers:
        given, past = (ids, 0) if case.is_prefill else (ids[-1:], case.cached)
        compiled, tokens = torch.compile(peer, dynamic=False), torch.tensor(given, device=device)
        step = measuring.as_graph(lambda: compiled(tokens, past).argmax())

    def timed() -> Record:
        timing = prompt_milliseconds if case.is_prefill else token_milliseconds
        row["ms"] = timing(ours, ids)
        if not case.is_prefill:
            row["sampling_ms"] = token_milliseconds(ours, ids, temperature=1, top_p=0.9)
            copy_ms = measuring.milliseconds(measuring.copy_moving(2 * COPY_BYTES), 10)
            row["floor_ms"] = case.model.step_bytes(case.bits, case.cached) / (2 * COPY_BYTES) * copy_ms
        if step:
            row["peer_ms"] = measuring.milliseconds(step, 1 if case.is_prefill else 10)
        if options.profile:
            plan = prefill_plan(ours, case.cached) if case.is_prefill else ours._decoder.step.plan
            row["kernels"] = measuring.profile(lambda: timing(ours, ids), plan)
        return row | {"gpu": torch.cuda.get_device_name(), "shortfall": trailing}

    return timed


def measure(name: str, options: argparse.Namespace, ready: Any, turn: Any) -> Record:
    def prepare() -> Record:
        with interrupted_at(time.monotonic() + options.deadline):
            return {"timed": prepared(CASES[name], options)}

    found = attempt(prepare)
    ready.wait()
    with turn:
        return {"case": name} | (attempt(found["timed"]) if "timed" in found else found)


def summary(rows: list[Record]) -> str:
    def cells(row: Record) -> dict[str, str]:
        def over_ours(key: str) -> float | None:
            return row[key] / row["ms"] if key in row else None

        times = {"ours": "ms", "sampling": "sampling_ms", "Inductor": "peer_ms", "floor": "floor_ms"}
        return {
            "case": row["case"],
            **{heading: results.text(row.get(key), ".3f") for heading, key in times.items()},
            "ratio": results.text(over_ours("peer_ms"), ".2f"),
            "of the bandwidth": results.text(over_ours("floor_ms"), ".0%"),
            "compile s": results.text(row.get("compile_s"), ".0f"),
        }

    machines = sorted({f"{row['gpu']}; times are in ms" for row in rows if "gpu" in row})
    failures = [f"FAILED {row['case']}: {row['failure']}" for row in rows if "failure" in row]
    profiles = results.profiles(row | {"runner": "ours"} for row in rows)
    return "\n".join([*profiles, *machines, *results.table(list(map(cells, rows))), *failures])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--target", metavar="CHIP", help="by default, the GPU's own")
    parser.add_argument("--no-peers", action="store_true", help="do not time Inductor")
    parser.add_argument("--profile", action="store_true", help="also time each kernel")
    parser.add_argument("--deadline", type=float, default=900, metavar="SECONDS", help="for preparing")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the rows here")
    options = parser.parse_args()
    if unknown := set(options.names) - set(CASES):
        parser.error(f"there is no case {min(unknown)}; choose from {', '.join(CASES)}")
    names, context = options.names or list(CASES), multiprocessing.get_context("spawn")
    with context.Manager() as shared, ProcessPoolExecutor(len(names), context) as pool:
        ready, turn = shared.Barrier(len(names)), shared.Lock()
        rows = [job.result() for job in [pool.submit(measure, name, options, ready, turn) for name in names]]
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1) + "\n")
    print(summary(rows))
    return int(any("failure" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
