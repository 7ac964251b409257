"""A JSON patch in the making, with the warnings that go with it."""

import copy
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass
class Changes:
    patch: list[Json] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def set(self, path: str, value: object) -> None:
        self.patch.append({"op": "add", "path": path, "value": value})

    def remove(self, path: str) -> None:
        self.patch.append({"op": "remove", "path": path})

    def annotate(self, written: Json, key: str, value: str) -> None:
        annotations = written.get("metadata", {}).get("annotations")
        if annotations is None:
            self.set("/metadata/annotations", {key: value})
        elif annotations.get(key) != value:
            self.set(pointer("metadata", "annotations", key), value)

    def applied_to(self, written: Json) -> Json:
        """A copy. Each change has to be to a key of a mapping."""
        result = copy.deepcopy(written)
        for change in self.patch:
            *parents, key = (_unescaped(each) for each in change["path"].split("/")[1:])
            inner: Any = result
            for each in parents:
                inner = inner[int(each)] if isinstance(inner, list) else inner.setdefault(each, {})
            if change["op"] == "remove":
                del inner[key]
            else:
                inner[key] = change["value"]
        return result

    def remove_annotation(self, key: str) -> None:
        self.remove(pointer("metadata", "annotations", key))


def pointer(*keys: str) -> str:
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)


def _unescaped(key: str) -> str:
    return key.replace("~1", "/").replace("~0", "~")
