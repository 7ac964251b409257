"""Takes the fields that the webhook rewrites out of their writer's managed fields.

The API server records a writer as the owner of what it sent, before any webhook runs. Another
manager that applies the same manifest would then conflict with it, over a value that neither has.
"""

import re

import msgspec

from gpudeck.admission.changes import Changes, Json, pointer

_REWRITTEN = re.compile(
    r"/spec/(?:(schedulerName|nodeName|affinity|tolerations|resourceClaims)(?:/-)?"
    r"|(containers|initContainers)/(\d+)/(resources|env)(?:/\w+)?)"
)


def disown_changed_fields(written: Json, changes: Changes) -> None:
    fields: dict[tuple[str, ...], None] = {}
    for match in filter(None, (_REWRITTEN.fullmatch(each["path"]) for each in changes.patch)):
        own, group, position, inner = match.groups()
        if own:
            fields["f:spec", f"f:{own}"] = None
        else:
            key = msgspec.json.encode({"name": written["spec"][group][int(position)]["name"]})
            fields["f:spec", f"f:{group}", f"k:{key.decode()}", f"f:{inner}"] = None
    entries = written.get("metadata", {}).get("managedFields")
    for number, entry in enumerate(entries if isinstance(entries, list) else ()):
        for field in fields:
            if _has(entry, ("fieldsV1", *field)):
                changes.remove(f"/metadata/managedFields/{number}/fieldsV1{pointer(*field)}")


def _has(value: object, keys: tuple[str, ...]) -> bool:
    return not keys or (
        isinstance(value, dict) and keys[0] in value and _has(value[keys[0]], keys[1:])
    )
