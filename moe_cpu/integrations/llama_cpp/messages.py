"""What the backend tells the user of a llama.cpp program."""

import sys

from moe_cpu.errors import printable


def say(message: object) -> None:
    print(f"moe_cpu: {printable(message)}", file=sys.stderr, flush=True)
