"""Imports point down the list in docs/architecture.md, those inside functions too."""

import ast
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each package's parts from the top down. Parts on one level do not import each other.
LEVELS = {
    "advmask": [
        "__main__",
        "cli",
        "bench evaluation explain ray textattack",
        "detection",
        "attacks",
        "pruning",
        "heads",
        "classifier",
        "gating",
        "structure",
        "io",
        "text",
        "errors",
    ],
    "advmask_kernels": ["encoder huggingface", "attention", "backends"],
}


def module_name(path, base):
    return ".".join(path.relative_to(base).with_suffix("").parts).removesuffix(".__init__")


FILES = {
    module_name(path, base): path
    for package, base in (("advmask", ROOT), ("advmask_kernels", ROOT / "kernels"))
    for path in (base / package).rglob("*.py")
}


@cache
def imported_names(module):
    """(module, name) for each import. The name is empty where a module itself is imported."""
    package = module if FILES[module].name == "__init__.py" else module.rpartition(".")[0]
    found = []
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            found += [(alias.name, "") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                whole = f"{source}.{alias.name}"
                found.append((whole, "") if whole in FILES else (source, alias.name))
    return found


def our_imports():
    return [
        (module, source, name)
        for module in FILES
        for source, name in imported_names(module)
        if source in FILES
    ]


def part(module):
    return tuple(module.split(".")[:2])


@pytest.mark.parametrize("package", LEVELS)
def test_imports_point_down(package):
    depth = {
        (package, name): level
        for level, names in enumerate(LEVELS[package])
        for name in names.split()
    }
    assert {part(module) for module in FILES if module.startswith(f"{package}.")} == set(depth)
    depth[(package,)] = -1
    assert not [
        f"{module} imports {source}"
        for module, source, name in our_imports()
        if {part(module), part(source)} <= set(depth)
        and part(module) != part(source)
        and depth[part(source)] <= depth[part(module)]
        and name != "__version__"
    ]


def test_no_modules_import_each_other_in_a_circle():
    sorter = TopologicalSorter()
    for module, source, _ in our_imports():
        sorter.add(module, source)
    order = list(sorter.static_order())
    assert order.index("advmask_kernels") < order.index("advmask.gating.hook")


def test_no_module_imports_a_private_name():
    assert not [
        f"{module} imports {source}.{name}"
        for module, source, name in our_imports()
        if name.startswith("_") and name not in ("__version__", "_cpu", "_cuda")
    ]


def test_advmask_uses_only_the_interfaces_of_the_kernels():
    used = {
        source
        for module, source, _ in our_imports()
        if part(module)[0] == "advmask" and part(source)[0] == "advmask_kernels"
    }
    parts = ("", ".encoder", ".huggingface")
    assert used == {f"advmask_kernels{name}" for name in parts}


def test_the_kernels_do_not_import_advmask():
    assert not [
        module
        for module, source, _ in our_imports()
        if part(module)[0] == "advmask_kernels" and part(source)[0] == "advmask"
    ]


def test_the_core_of_detection_imports_no_method():
    methods = ("advmask.detection.repair", "advmask.detection.subnetwork")
    importers = {
        module
        for module, source, _ in our_imports()
        if module.startswith("advmask.detection")
        for method in methods
        if source.startswith(method) and not module.startswith(method)
    }
    assert importers == {"advmask.detection.detector"}
