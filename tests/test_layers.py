"""Each package imports only from the packages below it."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parent.parent / "streambss"
# Top layer first. A package may import from its own layer and from the layers after it.
LAYERS = [
    {"cli"},
    {"sklearn", "mne"},
    {"jobs"},
    {"report"},
    {"pipeline"},
    {"artifacts"},
    {"matrix"},
    {"room"},
    {"audio"},
    {"io"},
    {"stages"},
    {"contrasts"},
    {"_kernels"},
    {"_util", "model", "migrations", "metrics", "synthetic"},
    {"block", "processor", "dataframes", "errors", "diagnostics"},
]
LAYER_INDICES = {package: index for index, packages in enumerate(LAYERS) for package in packages}
MODULE_PATHS = {
    ".".join(path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path
    for path in PACKAGE_DIRECTORY.rglob("*.py")
    if path != PACKAGE_DIRECTORY / "__init__.py"
}


def iter_imported_names(module):
    """Yield every dotted name that `module` imports, also in functions and for type checking."""
    for node in ast.walk(ast.parse(MODULE_PATHS[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def find_imported_modules(module):
    """Return the modules of this package that `module` imports."""
    names = [name for name in iter_imported_names(module) if name.startswith("streambss.")]
    names = [name.removeprefix("streambss.") for name in names]
    return {name if name in MODULE_PATHS else name.rpartition(".")[0] for name in names}


def get_package(module):
    return module.partition(".")[0]


def test_no_package_imports_from_a_higher_layer():
    violations = [
        f"{module} imports {imported}"
        for module in MODULE_PATHS
        for imported in find_imported_modules(module)
        if LAYER_INDICES[get_package(imported)] < LAYER_INDICES[get_package(module)]
    ]
    assert violations == []


def test_io_imports_no_algorithm():
    imported_packages = {
        get_package(imported)
        for module in MODULE_PATHS
        if get_package(module) == "io"
        for imported in find_imported_modules(module)
    }
    assert imported_packages <= {"io", "_util", "block", "dataframes", "errors"}


def test_there_is_no_import_cycle():
    graph = {module: find_imported_modules(module) for module in MODULE_PATHS}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULE_PATHS)
