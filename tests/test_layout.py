"""Imports point only downwards."""

import ast
from importlib.util import resolve_name

from helpers import ROOT

LEVELS = """testing study training distributed serving diagnostics conversion data checkpoints modeling_mhc
configuration integrations modeling connections kernels"""


def test_imports_point_downwards():
    order, upwards, seen = LEVELS.split(), [], 0
    for path in (ROOT / "mhc_transformers").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())) if parts[1] in order else ():
            if isinstance(node, ast.ImportFrom) and node.level:
                name = resolve_name("." * node.level + (node.module or node.names[0].name), ".".join(parts[:-1]))
                seen += 1
                if order.index(name.split(".")[1]) < order.index(parts[1]):
                    upwards.append((path.name, name))
    assert seen > 100 and not upwards
