"""`stridewise generate`."""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from stridewise.cli import console, flags, overwriting
from stridewise.errors import Error
from stridewise.generation import folder
from stridewise.generation.chat import Chat, tokenizer_files
from stridewise.generation.generator import Generator

_USUAL_NEW_TOKENS = 512


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt", metavar="TEXT", help="what to answer (default: each line of stdin in turn, as a chat)")
    add("--system", metavar="TEXT", help="the chat's first message, in place of the template's own")
    add("--raw", action="store_true", help="continue the text as it is, without the chat template")
    add("--tokenizer", metavar="FOLDER", help="where tokenizer.json is (default: with the model)")
    add("--save", metavar="FILE", help="write the generator to a .swx file; without --prompt, do no more")
    add = parser.add_argument_group("choosing tokens").add_argument
    add(
        "--max-new-tokens",
        type=int,
        default=_USUAL_NEW_TOKENS,
        metavar="N",
        help=f"the longest answer (default: {_USUAL_NEW_TOKENS})",
    )
    add("--temperature", type=float, default=0, metavar="T", help="0, the default, takes the likeliest token")
    add("--top-k", type=int, metavar="K", help="draw from only so many of the likeliest")
    add("--top-p", type=float, metavar="P", help="draw from the fewest that have this share of the chance")
    add("--seed", type=int, metavar="N", help="makes the draws repeat")
    group = parser.add_argument_group("compiling")
    group.add_argument(
        "--max-length", type=int, metavar="N", help="the longest text (default: the model's, up to 4096)"
    )
    flags.add_compiler_flags(group)


def generate(arguments: argparse.Namespace) -> None:
    """Stream text from a decoder."""
    if arguments.raw and arguments.system is not None:
        raise console.UsageError("--system needs the chat template, which --raw leaves out")
    if not (path := Path(arguments.model)).exists():
        raise Error(f'cannot read "{path}": there is no such file or folder')
    home = Path(arguments.tokenizer or folder.home_of(path))
    overwriting.check(arguments.save, tokenizer_files(home))
    only_saves = arguments.save is not None and arguments.prompt is None
    # First, since compiling takes a while.
    chat = None if only_saves else Chat(home)
    if chat and arguments.system is not None and not chat.has_template:
        raise Error("--system needs a chat template, and the tokenizer has none")
    keywords = flags.compile_keywords(arguments)
    model = Generator(path, max_length=arguments.max_length, device=arguments.device, **keywords)
    if arguments.save is not None:
        model.save(arguments.save)
    if chat is None:
        return
    messages = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    for text in _lines() if arguments.prompt is None else [arguments.prompt]:
        messages.append({"role": "user", "content": text})
        ids = chat.ask(messages) if chat.has_template and not arguments.raw else chat.encode(text)
        if (answer := _answer(model, chat, ids, arguments)) is None:
            return
        messages.append({"role": "assistant", "content": answer})


def _lines() -> Iterator[str]:
    while sys.stdin:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline()):
            return
        if text := line.decode("utf-8-sig", "surrogateescape").strip():
            yield text


def _answer(model: Generator, chat: Chat, ids: Sequence[int], arguments: argparse.Namespace) -> str | None:
    """None if nobody reads stdout any longer."""
    choosing = {
        name: getattr(arguments, name) for name in ("max_new_tokens", "temperature", "top_k", "top_p", "seed")
    }
    stop, pieces, times = {*model.stop, *chat.stop}, [], [time.perf_counter()]
    tokens, answer = model.generate(ids, stop=stop, **choosing), None

    def timed() -> Iterator[int]:
        for token in tokens:
            times.append(time.perf_counter())
            if token not in stop:
                yield token

    with console.output(None) as file:
        try:
            for piece in chat.pieces(ids, timed()):
                pieces.append(piece)
                file.write(piece.encode())
                file.flush()
        finally:
            file.write(b"\n")
            file.flush()
        answer = "".join(pieces)
    count = len(times) - 1
    limit = " (--max-new-tokens)" * (count == arguments.max_new_tokens)
    figures = [f"{len(ids):,} tokens in, {count:,} out{limit}"]
    if count:
        figures.append(f"the first after {times[1] - times[0]:.3f} s")
    if count > 1:
        figures.append(f"then {(count - 1) / (times[-1] - times[1]):,.1f} tokens/s")
    console.report(", ".join(figures))
    return answer
