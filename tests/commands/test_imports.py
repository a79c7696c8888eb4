import ast
import graphlib
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src"


def import_order(root):
    """Raises CycleError at an import circle, even one that is only for types."""
    files = {".".join(path.relative_to(root).with_suffix("").parts): path for path in root.rglob("*.py")}
    imports = {module: set() for module in files}
    for module, path in files.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                imports[module] |= {node.module, *(f"{node.module}.{each.name}" for each in node.names)} & set(files)
    return list(graphlib.TopologicalSorter(imports).static_order())


def test_no_module_imports_one_that_imports_it(tmp_path):
    order = import_order(SOURCE)
    assert order.index("firedamp.record.capacity") < order.index("firedamp.record.search_folder")
    (tmp_path / "a.py").write_text("from b import x")
    (tmp_path / "b.py").write_text("from a import y")
    with pytest.raises(graphlib.CycleError):
        import_order(tmp_path)
