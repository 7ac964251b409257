"""The bookkeeping that most observers of a watch share."""

from collections.abc import Callable, Set
from operator import attrgetter
from typing import Generic, TypeVar

from gpudeck.kube.objects import Object

T = TypeVar("T", bound=Object)
V = TypeVar("V")


class Store(Generic[T, V]):
    """An observer that keeps the value which `read` gives for each object, unless that is None.

    `key` names the object's attribute under which the value is kept. After `items` has been
    updated, `on_change` is called with the key, the old value and the new value.
    """

    def __init__(
        self,
        read: Callable[[T], V | None],
        key: str = "metadata.uid",
        on_change: Callable[[str, V | None, V | None], None] = lambda *_: None,
    ) -> None:
        self.items: dict[str, V] = {}
        self._uids: dict[str, str] = {}
        self._value_of = read
        self._key_of = attrgetter(key)
        self._notify = on_change

    def put(self, item: T) -> None:
        key = self._key_of(item)
        if (value := self._value_of(item)) is None:
            self._remove(key)
            return
        before = self.items.get(key)
        self.items[key] = value
        self._uids[key] = item.metadata.uid
        self._notify(key, before, value)

    def delete(self, item: T) -> None:
        self._remove(self._key_of(item))

    def keep_only(self, uids: Set[str], *, version: int) -> None:
        for key in [key for key, uid in self._uids.items() if uid not in uids]:
            self._remove(key)

    def _remove(self, key: str) -> None:
        if self._uids.pop(key, None) is not None:
            self._notify(key, self.items.pop(key), None)
