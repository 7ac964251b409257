"""A JSON patch in the making, with the warnings that go with it."""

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

    def remove_annotation(self, key: str) -> None:
        self.remove(pointer("metadata", "annotations", key))


def pointer(*keys: str) -> str:
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)
