"""What import-linter cannot see: only the store reaches its own lock and tables."""

import ast
from pathlib import Path

import rltask

SOURCE = Path(rltask.__file__).parent
INSIDES = {"storage", "lock", "kernel", "priorities", "limiter", "indexes"}
NAMES_OF_A_STORE = {"store", "_store", "core", "_core", "head", "loaded", "own"}


def reaches_inside(node):
    if not (isinstance(node, ast.Attribute) and node.attr in INSIDES):
        return False
    owner = node.value.func if isinstance(node.value, ast.Call) else node.value
    return getattr(owner, "id", getattr(owner, "attr", "")) in {*NAMES_OF_A_STORE, "core_of"}


def test_no_other_package_touches_the_stores_lock_or_tables():
    folders = {
        path.relative_to(SOURCE).parts[0]
        for path in SOURCE.rglob("*.py")
        if any(map(reaches_inside, ast.walk(ast.parse(path.read_text("utf-8")))))
    }
    assert folders == {"store"}
