"""Reads the docstrings of a class's fields, which Python does not keep at run time."""

import ast
import inspect
from itertools import pairwise


def field_docstrings(cls: type) -> dict[str, str]:
    """Returns each field's docstring as one line, by the field's name."""
    (definition,) = ast.parse(inspect.getsource(cls)).body
    assert isinstance(definition, ast.ClassDef)
    docstrings = {}
    for statements in pairwise(definition.body):
        match statements:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                docstrings[name] = " ".join(text.split())
    return docstrings
