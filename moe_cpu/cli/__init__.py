"""The moe-cpu command."""

import argparse
import json
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from moe_cpu import __version__
from moe_cpu.cli import bench, chat, exec, info, pack, run, verify
from moe_cpu.errors import printable

# Each has add_arguments(parser), execute(arguments) -> report, and lines(report).
# exec never returns, and so has no report.
COMMANDS = frozendict(
    exec=exec, run=run, info=info, verify=verify, bench=bench, pack=pack, chat=chat
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)} (see --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="moe-cpu", description="Runs the expert layers of GGUF models on the CPU."
    )
    parser.add_argument("--version", action="version", version=f"moe-cpu {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        if module is not exec:
            command.add_argument("--json", action="store_true", help="print the report as JSON")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv[:1] == ["exec"] and argv[1:2] not in (["-h"], ["--help"], ["--"]):
        argv.insert(1, "--")  # or argparse would drop a "--" that is the program's
    arguments = _parser().parse_args(argv)
    command = COMMANDS[arguments.command]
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
