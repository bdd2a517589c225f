"""Runs a llama.cpp program, such as llama-server, with our kernels inside it."""

import argparse
from typing import NoReturn

lazy from moe_cpu.integrations.llama_cpp import launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", help="the program, as you would run it")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="its own arguments")


def execute(arguments: argparse.Namespace) -> NoReturn:
    launch.execute([arguments.program, *arguments.arguments])
