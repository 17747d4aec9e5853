"""Copies the installed Ray into a folder, and deletes its Compiled Graph there.

What stays is what Ray Serve and `.bind()` need: the plain nodes of `ray.dag`. With the folder on
PYTHONPATH, the tests show that the engine outlives the removal.
"""

import ast
import importlib.util
import re
import shutil
import sys
from pathlib import Path

DELETED = (
    "dag/collective_node.py",
    "dag/compiled_dag_node.py",
    "dag/context.py",
    "dag/dag_node_operation.py",
    "dag/dag_operation_future.py",
    "experimental/channel",
    "experimental/collective/operations.py",
    "experimental/compiled_dag_ref.py",
    "experimental/util",
)
EDITED = (
    "_private/serialization.py",
    "_private/worker.py",
    "dag/__init__.py",
    "dag/dag_node.py",
    "experimental/collective/__init__.py",
)
# A statement goes if it names any of these outside its own body.
MENTION = re.compile(
    r"compiled_dag|CompiledDAG|is_dag_ref|experimental\.(channel|util)|collective\.operations"
    r"|collective_node|dag_operation_future|dag\.context|type_hint|is_cgraph_output_node"
    r"|experimental_compile|with_tensor_transport"
)
# Ray's extension imports these as it loads, so they can be taken away only afterwards.
EXCEPTIONS = "RayChannelError", "RayChannelTimeoutError", "RayCgraphCapacityExceeded"


class Deleter(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> ast.AST | None:
        if isinstance(node, ast.FunctionDef) and node.name == "get":
            for argument in node.args.args:
                argument.annotation = None
        if isinstance(node, ast.stmt) and MENTION.search(heading_of(node)):
            return None
        self.generic_visit(node)
        if getattr(node, "body", None) == []:
            node.body = [ast.Pass()]
        return node


def heading_of(statement: ast.stmt) -> str:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
        return ""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return statement.name
    return ast.unparse(statement).partition("\n")[0]


def main() -> None:
    ray = Path(sys.argv[1]) / "ray"
    installed = Path(importlib.util.find_spec("ray").origin).parent
    shutil.copytree(installed, ray, ignore=shutil.ignore_patterns("__pycache__", "rllib", "jars"))
    for path in (ray / name for name in DELETED):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for path in (ray / name for name in EDITED):
        path.write_text(ast.unparse(Deleter().visit(ast.parse(path.read_text()))))
    with (ray / "__init__.py").open("a") as package:
        package.writelines(f"del exceptions.{name}\n" for name in EXCEPTIONS)


if __name__ == "__main__":
    main()
