"""The package's shape, and the examples that its documents show."""

import ast
import re

import pytest
from support import ROOT, python

ORDER = "errors limits files arrays sharding partition trace comm backends kernels tensor".split()
ORDER += "ops nn models pipeline training inference planner testing viewer cli".split()
PAGES = [ROOT / "README.md", ROOT / "tutorials" / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_each_package_imports_only_from_those_above_it():
    for path in (ROOT / "ref3d").rglob("*.py"):
        own = path.relative_to(ROOT / "ref3d").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())) if not own.startswith("__") else []:
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in (prefix + alias.name for alias in node.names):
                    if name.startswith("ref3d.") and name != "ref3d.__version__":
                        assert ORDER.index(name.split(".")[1]) <= ORDER.index(own), (path, name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere_and_its_python_prints_what_it_shows(page, tmp_path):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in titles]
    blocks = re.findall(r"```python\n(.*?)```\n(?:\n```output\n(.*?)```)?", text, re.S)
    if blocks:
        (tmp_path / "page.py").write_text("\n".join(code for code, _ in blocks))
        result = python("page.py", cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        for line in "".join(shown for _, shown in blocks).splitlines():
            assert re.search(".*".join(map(re.escape, line.split("…"))), result.stdout), (
                result.stdout
            )


def test_the_classifier_example_learns_in_3d():
    result = python(ROOT / "examples" / "classifier.py")
    assert "trains like the dense model" in result.stdout, result.stderr
    assert float(re.search(r"new points: (.*)%", result.stdout)[1]) > 95
