"""Write a checkpoint as a Hugging Face model folder, with its tokenizer."""

import argparse

from ref3d.cli.terminal import printable
from ref3d.inference import export
from ref3d.models.gpt import DTYPES


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="DIR/step-N, or DIR for its newest"
    )
    parser.add_argument("folder", metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--dtype", choices=DTYPES, help="(default: float32; float64 after a float64 run)"
    )


def main(flags: argparse.Namespace) -> int:
    export(flags.checkpoint, flags.folder, dtype=flags.dtype)
    print(printable(flags.folder))
    return 0
