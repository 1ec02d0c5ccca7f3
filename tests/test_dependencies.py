import ast
import pkgutil
import re

import mtl_core

PRIVATE_NAME = re.compile(r"(torch|timm|optuna)(\.\w+)*\._[a-zA-Z]")
ALLOWED_NAMES = {
    *("torch._C", "torch._C._jit_set_onnx_log_enabled"),  # No public function silences the tracer.
    # The public getters resolve inheritance, so they can't save and restore a caller's settings.
    *("torch.backends._get_fp32_precision_state", "torch.backends._set_fp32_precision_state"),
}


def iter_dotted_names(source):
    """Yield each imported name, and the source of each attribute access."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_package_uses_no_private_library_names(project):
    names = {
        name for path in (project / "mtl_core").rglob("*.py") for name in iter_dotted_names(path.read_bytes())
    }
    assert [name for name in names - ALLOWED_NAMES if PRIVATE_NAME.match(name)] == []


def test_no_subpackage_shadows_a_public_function():
    """Importing a subpackage binds its name on `mtl_core`."""
    assert {module.name for module in pkgutil.iter_modules(mtl_core.__path__)}.isdisjoint(mtl_core.__all__)
