"""Fails if a layer imports from one above it, or by its folder's bare name, which would load a second copy."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = ["platform", "actors", "pipelines", "tuning", "dashboards", "outrider"]


def imports(path: Path) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.lineno, f"{'.' * node.level}{node.module or ''}.{alias.name}") for alias in node.names)


def faults(root: Path) -> Iterator[str]:
    for level, layer in enumerate(LAYERS):
        for path in sorted((root / layer).rglob("*.py")):
            for line, name in imports(path):
                package, inner, *_ = [*name.split("."), ""]
                where = f"{path.relative_to(root)}:{line}"
                if package in ("", *LAYERS[1:-1]):
                    yield f"{where}: import {name} by its full name, under outrider"
                elif package == "outrider" and LAYERS.index(inner if inner in LAYERS else package) > level:
                    yield f"{where}: {layer} may not import {name}"


if __name__ == "__main__":
    found = list(faults(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1]))
    print("\n".join(found) or "Imports point one way.")
    sys.exit(bool(found))
