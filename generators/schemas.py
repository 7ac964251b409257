"""Turns a type into a JSON schema that both Helm and the API server accept.

msgspec's own schemas will not do, since a CRD may have no references and no null type.
"""

from collections.abc import Callable
from typing import Any

from msgspec import inspect as types

from generators.docstrings import field_docstrings

Schema = dict[str, Any]
Amendment = Callable[[type, Schema], None]
"""Adds to the schema of a struct what the struct's types cannot say."""


def schema_of(described: types.Type, amend: Amendment | None = None) -> Schema:
    match described:
        case types.Metadata(inner, keywords):
            # A validator ignores whatever stands beside a reference.
            is_reference = keywords and "$ref" in keywords
            return ({} if is_reference else schema_of(inner, amend)) | (keywords or {})
        case types.AnyType():
            return {}
        case types.BoolType():
            return {"type": "boolean"}
        case types.StrType():
            return {"type": "string"}
        case types.IntType() | types.FloatType():
            kind = "integer" if isinstance(described, types.IntType) else "number"
            return _present(type=kind, minimum=described.ge, maximum=described.le)
        case types.LiteralType(values):
            return {"type": "string", "enum": list(values)}
        case types.ListType() | types.VarTupleType():
            items = schema_of(described.item_type, amend)
            return _present(type="array", maxItems=described.max_length, items=items)
        case types.DictType():
            entries = schema_of(described.value_type, amend)
            return _present(type="object", additionalProperties=entries or None)
        case types.UnionType(alternatives):
            not_null = [other for other in alternatives if not isinstance(other, types.NoneType)]
            return _union([schema_of(alternative, amend) for alternative in not_null])
        case types.StructType():
            return _struct(described, amend)
    raise TypeError(f"there is no schema for {described}")


def _union(alternatives: list[Schema]) -> Schema:
    match sorted(alternatives, key=lambda schema: schema["type"]):
        case [only]:
            return only
        case [{"type": "integer"}, {"type": "string"}]:
            return {"x-kubernetes-int-or-string": True}
        case [{"type": "boolean"}, {"enum": words}]:
            return {"enum": [*words, True, False]}
    raise TypeError(f"there is no schema for a union of {alternatives}")


def _struct(described: types.StructType, amend: Amendment | None) -> Schema:
    docstrings = field_docstrings(described.cls)
    properties = {
        field.encode_name: _present(
            description=docstrings.get(field.name),
            **schema_of(field.type, amend),
            default=field.default if isinstance(field.default, int | str) else None,
        )
        for field in described.fields
    }
    required = [field.encode_name for field in described.fields if field.required]
    schema = _present(type="object", required=required or None, properties=properties)
    if amend:
        amend(described.cls, schema)
    return schema


def _present(**keywords: object) -> Schema:
    return {keyword: value for keyword, value in keywords.items() if value is not None}
