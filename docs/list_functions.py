"""Print the table of NumPy's functions that work on a tensor. With --write, put it in numpy.md."""

import re
import sys
from collections import defaultdict
from pathlib import Path

import ref3d  # noqa: F401 (importing it registers the functions)
from ref3d.tensor.library import SENDS

alike = defaultdict(list)
for name, sends in SENDS.items():
    alike[sends].append(f"`x{name}`" if name.startswith(".") else f"`{name}`")

table = "| Function | What it sends |\n| --- | --- |\n"
for sends, names in alike.items():
    table += f"| {' '.join(names)} | {sends} |\n"

if sys.argv[1:] == ["--write"]:
    page = Path(__file__).with_name("numpy.md")
    page.write_text(re.sub(r"\| Function \|.*\n(\|.*\n)*", lambda _: table, page.read_text()))
else:
    print(table, end="")
