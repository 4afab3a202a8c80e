"""Which names a model file's source defines, and which of them the user's own code uses."""

import ast
from pathlib import Path

from rainband.job import sources


class SourceNames:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.used: set[object] = set()
        """Those that another statement reads, or has as a string."""
        self.declared_global: set[str] = set()
        self._defined: set[str] = set()
        for statement in sources.parse(path, path.read_bytes()).body:
            own = _defined_by(statement)
            self._defined |= own
            for node in ast.walk(statement) if "__all__" not in own else ():
                match node:
                    case ast.Name(id=name, ctx=ast.Load()) | ast.Constant(value=str(name)):
                        self.used |= {name} - own
                    case ast.Global():
                        self.declared_global.update(node.names)

    def is_unused(self, name: str) -> bool:
        """The file defines it, and neither the file nor a neighbour has any use for it."""
        if name not in self._defined or name in self.used:
            return False
        neighbours = (path for path in self.path.parent.rglob("*.py") if path != self.path)
        return not any(name.encode() in path.read_bytes() for path in neighbours)


def _defined_by(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.Assign(targets=targets):
            return {target.id for target in targets if isinstance(target, ast.Name)}
        case ast.FunctionDef(decorator_list=[]):  # a decorator may have a use for the function
            return {statement.name}
    return set()
