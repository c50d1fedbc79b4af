"""Checks the rules that keep the source's imports simple. It prints each violation, and fails if there is one.

1. A layer imports only from itself and the layers before it in `LAYERS`, and by the full name under `outrider`,
   since a folder's bare name would load a second copy of the module.
2. No method imports another method, and no other module imports a method. The registry finds them by itself.
3. There are no import cycles. An import inside a function counts, and one under `TYPE_CHECKING` does not.
"""

import ast
import graphlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

LAYERS = ["platform", "actors", "pipelines", "tuning", "dashboards", "outrider"]
METHODS = "outrider.pipelines.methods"


class Import(NamedTuple):
    where: str  # path:line
    importer: str  # the importing module's full name
    name: str  # what it imports: a module, or a name in a module
    at_run_time: bool


def find_modules(root: Path) -> dict[str, Path]:
    """The source files, by their full module names."""
    modules = {}
    for layer in LAYERS:
        for path in sorted((root / layer).rglob("*.py")):
            parts = path.relative_to(root).with_suffix("").parts
            name = ".".join(parts if layer == "outrider" else ("outrider", *parts))
            modules[name.removesuffix(".__init__")] = path
    return modules


def find_imports(root: Path, importer: str, path: Path) -> Iterator[Import]:
    tree = ast.parse(path.read_text(encoding="utf-8"))
    type_only = {
        node
        for block in ast.walk(tree)
        if isinstance(block, ast.If) and ast.unparse(block.test).endswith("TYPE_CHECKING")
        for statement in block.body
        for node in ast.walk(statement)
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{'.' * node.level}{node.module or ''}." if isinstance(node, ast.ImportFrom) else ""
            where = f"{path.relative_to(root)}:{node.lineno}"
            yield from (Import(where, importer, prefix + alias.name, node not in type_only) for alias in node.names)


def module_of(name: str, modules: dict[str, Path]) -> str:
    """The source module that is or defines `name`. It is empty for a name from another library."""
    while name and name not in modules:
        name = name.rpartition(".")[0]
    return name


def layer_of(name: str) -> str:
    inner = [*name.split("."), ""][1]
    return inner if inner in LAYERS else "outrider"


def method_of(module: str, modules: dict[str, Path]) -> str | None:
    """The method that a module belongs to. A method is one file, or a package that holds a file of its own name."""
    if not module.startswith(f"{METHODS}.") or modules[module].name == "__init__.py":
        return None
    package = module.rpartition(".")[0]
    is_one_method = f"{package}.{package.rpartition('.')[2]}" in modules and package.count(".") > METHODS.count(".") + 1
    return package if is_one_method else module


def layer_violations(imports: list[Import]) -> Iterator[str]:
    for where, importer, name, _ in imports:
        package = name.partition(".")[0]
        if package in ("", *LAYERS[1:-1]):
            yield f"{where}: import {name} by its full name, under outrider"
        elif package == "outrider" and LAYERS.index(layer_of(name)) > LAYERS.index(layer_of(importer)):
            yield f"{where}: {layer_of(importer)} may not import {name}"


def method_violations(imports: list[Import], modules: dict[str, Path]) -> Iterator[str]:
    for where, importer, name, _ in imports:
        method = method_of(module_of(name, modules), modules)
        if method and method != method_of(importer, modules):
            yield f"{where}: {name} belongs to a method. Move what is shared out of pipelines/methods"


def cycles(imports: list[Import], modules: dict[str, Path]) -> Iterator[str]:
    graph: dict[str, set[str]] = {module: set() for module in modules}
    for _, importer, name, at_run_time in imports:
        if at_run_time and (imported := module_of(name, modules)) not in ("", importer):
            graph[importer].add(imported)
    while True:
        try:
            return graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]  # each module imports the next
            graph[cycle[0]].remove(cycle[1])
            yield f"import cycle: {' -> '.join(cycle)}"


def violations(root: Path) -> list[str]:
    modules = find_modules(root)
    imports = [found for name, path in modules.items() for found in find_imports(root, name, path)]
    return [*layer_violations(imports), *method_violations(imports, modules), *cycles(imports, modules)]


if __name__ == "__main__":
    found = violations(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1])
    print("\n".join(found) or "The imports keep the rules.")
    sys.exit(bool(found))
