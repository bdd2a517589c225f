"""Talk with a GGUF model, through transformers."""

import argparse
import math
import sys
from collections.abc import Iterator

from moe_cpu.cli.common import Report, figure, positive, require_extra
from moe_cpu.errors import printable
lazy from moe_cpu.integrations.transformers import from_pretrained, load_tokenizer
lazy from moe_cpu.integrations.transformers.conversation import Conversation


def _temperature(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a GGUF file, or OWNER/REPOSITORY/FILE.gguf on the hub")
    parser.add_argument("--system", help="a system message to start with")
    parser.add_argument(
        "--tokens", type=positive, default=2048, help="the most in one answer (default: 2048)"
    )
    parser.add_argument(
        "--temperature", type=_temperature, help="0 takes the likeliest token (default: the file's)"
    )


def _questions() -> Iterator[str]:
    """One for each line of the input, until it ends or Ctrl-C is pressed."""
    if sys.stdin.isatty():
        print("Ctrl-C stops an answer, and Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.buffer.readline().decode(sys.stdin.encoding, "replace")
        except KeyboardInterrupt:
            return
        if not line:
            return
        if line.strip():
            yield line.strip()


def execute(arguments: argparse.Namespace) -> Report:
    require_extra("transformers", "torch", "transformers")
    stream = sys.stderr if arguments.json else sys.stdout

    def show(text: str) -> None:
        """The model's words must not drive the terminal."""
        safe = "".join(c if c in "\n\t\u200c\u200d\xa0\u202f\u3000" else printable(c) for c in text)
        stream.write(safe.encode(stream.encoding, "backslashreplace").decode(stream.encoding))
        stream.flush()

    model, tokenizer = from_pretrained(arguments.model), load_tokenizer(arguments.model)
    conversation = Conversation(model, tokenizer, arguments.system)
    for question in _questions():
        answer = conversation.ask(question, show, arguments.tokens, arguments.temperature)
        show("\n")
        if answer.is_cut_off:
            print(f"[stopped after {answer.tokens} tokens]", file=sys.stderr)
    return {"messages": conversation.messages, **conversation.speeds()}


def lines(report: Report) -> Iterator[str]:
    for part in ("prompt", "decode"):
        speed = figure(report[f"{part}_tokens_per_second"], ".1f")
        yield f"{part.capitalize()}: {report[f'{part}_tokens']} tokens, {speed} tokens/s"
