"""The moe-cpu command."""

import argparse
import importlib
import json
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from moe_cpu import __version__
from moe_cpu.errors import printable

# Each is a module with add_arguments(parser), execute(arguments) -> report, and lines(report).
# exec never returns, and so has no report.
COMMANDS = ("exec", "run", "info", "verify", "bench", "pack", "chat")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)} (see --help)\n")


def _parser(names: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="moe-cpu", description="Runs the expert layers of GGUF models on the CPU."
    )
    parser.add_argument("--version", action="version", version=f"moe-cpu {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name in names:
        module = importlib.import_module(f"moe_cpu.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(module=module)
        if name != "exec":
            command.add_argument("--json", action="store_true", help="print the report as JSON")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv[:1] == ["exec"] and argv[1:2] not in (["-h"], ["--help"], ["--"]):
        argv.insert(1, "--")  # or argparse would drop a "--" that is the program's
    # Only the chosen command is imported, so that exec starts its program at once.
    arguments = _parser([name for name in COMMANDS if [name] == argv[:1]] or COMMANDS).parse_args(
        argv
    )
    command = arguments.module
    # Unwinding removes unfinished files.
    earlier_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        report = command.execute(arguments)
        if arguments.json:
            print(json.dumps(report, indent=2))
        else:
            text = "\n".join(printable(line) for line in command.lines(report))
            print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        print(f"moe-cpu: error: {printable(error) or type(error).__name__}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("moe-cpu: interrupted", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)
    return 0 if report.get("passed", True) else 1
