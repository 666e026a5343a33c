"""What imports what."""

import ast
import graphlib
import re
import tomllib
from pathlib import Path

import grimp
import pytest

import tensorcheck

PACKAGE = Path(tensorcheck.__file__).parent


def imported_by_name(source, modules):
    """Gives the modules that a source's calls of `import_module` may reach.

    A blank in an f-string stands for each string of the source that makes it a module's name, or else for any name.
    """
    nodes = list(ast.walk(ast.parse(source)))
    strings = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    for call in nodes:
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith(("import_module", "__import__")):
            name = call.args[0]
            assert isinstance(name, ast.Constant | ast.JoinedStr), f"spell out the package in {ast.unparse(call)}"
            parts = name.values if isinstance(name, ast.JoinedStr) else [name]
            for blank in f"({'|'.join(map(re.escape, strings))})", r"\w+":
                pattern = "".join(re.escape(part.value) if isinstance(part, ast.Constant) else blank for part in parts)
                if reached := [module for module in modules if re.fullmatch(pattern, module)]:
                    yield from reached
                    break


@pytest.mark.parametrize(
    ("source", "reached"),
    [
        ("def f(): importlib.import_module('top.a')", ["top.a"]),
        ("NAMES = 'b', 'c'; import_module(f'top.{name}')", ["top.b"]),
        ("import_module(f'top.{name}')", ["top.a", "top.b"]),
    ],
)
def test_imports_by_name_are_seen(source, reached):
    assert list(imported_by_name(source, ["top", "top.a", "top.b"])) == reached


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions, those for type checking and those by name count too."""
    graph = grimp.build_graph("tensorcheck", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        imports[module] |= set(imported_by_name(path.read_text(), graph.modules)) - {module}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_the_manual_shows_the_layers_that_are_enforced():
    contracts = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    table = (PACKAGE.parent / "docs/architecture.md").read_text().partition("| Layer | Job |")[2].partition("\n\n")[0]
    rows = [row for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for row in cell.split("then")]
    shown = [set(re.findall(r"`(\w+)/?`", row)) for row in rows]
    assert shown == [set(layer.split(" | ")) for layer in contracts[0]["layers"]]
