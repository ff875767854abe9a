"""Checks that what our source takes from Megatron, vLLM and torch exists, on every branch: check_names.py [LIBRARY …]

It covers imports, attributes that are read or replaced, and the keywords of calls. It cannot see an object's attributes
where only a run would show the object's type.
"""

import ast
import inspect
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import megatron_alive

LIBRARIES = ("megatron", "vllm", "torch")


def missing_names(source: str, libraries: Sequence[str] = LIBRARIES) -> Iterator[tuple[int, str]]:
    """Each with its line."""
    nodes = list(ast.walk(ast.parse(source)))
    imported: dict[str, str] = {}
    taken: list[tuple[int, str, list[str]]] = []
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                imported[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                taken.append((node.lineno, f"{node.module}.{alias.name}", []))
        elif isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                imported[alias.asname or package] = alias.name if alias.asname else package
                taken.append((node.lineno, alias.name, []))

    for node in nodes:
        if isinstance(node, ast.Attribute):
            taken.append((node.lineno, _dotted_name(node, imported), []))
        elif isinstance(node, ast.Call):
            name = _dotted_name(node.func, imported)
            taken.append((node.lineno, name, [keyword.arg for keyword in node.keywords if keyword.arg]))
            if name == "unittest.mock.patch":
                taken.append((node.lineno, ast.literal_eval(node.args[0]), []))

    for line, name, keywords in taken:
        if name.partition(".")[0] not in libraries:
            continue
        try:
            found = _resolve(name)
        except (ImportError, AttributeError):
            yield line, name
        else:
            yield from ((line, f"{name}({keyword}=)") for keyword in keywords if not _takes(found, keyword))


def _resolve(name: str) -> object:
    """A package's attribute wins over its module of the same name, as `torch.multiprocessing.spawn` does."""
    found = pkgutil.resolve_name(name)
    package, _, last = name.rpartition(".")
    return getattr(sys.modules.get(package), last, found)


def _dotted_name(node: ast.expr, imported: dict[str, str]) -> str:
    """Empty unless it starts at an imported name."""
    if isinstance(node, ast.Name):
        return imported.get(node.id, "")
    if isinstance(node, ast.Attribute) and (owner := _dotted_name(node.value, imported)):
        return f"{owner}.{node.attr}"
    return ""


def _takes(function: object, keyword: str) -> bool:
    assert callable(function)
    try:
        signature = inspect.signature(function)
    except ValueError:  # Compiled functions have none.
        return True
    try:
        signature.bind_partial(**{keyword: None})
    except TypeError:
        return False
    return True


def package_problems(libraries: Sequence[str]) -> list[str]:
    return [
        f"{path}:{line}: there is no {name}"
        for path in sorted(Path(megatron_alive.__file__).parent.rglob("*.py"))
        for line, name in sorted(set(missing_names(path.read_text(), libraries)))
    ]


if __name__ == "__main__":
    sys.exit("\n".join(package_problems(sys.argv[1:] or LIBRARIES)) or None)
