from gpudeck.kube.objects import Metadata, Object
from gpudeck.kube.store import Store


def named(name, uid, **labels):
    return Object(Metadata(name, uid=uid, labels=labels))


def store_of_sizes():
    changes = []
    store = Store(
        lambda item: item.metadata.labels.get("size"),
        "metadata.name",
        lambda *change: changes.append(change),
    )
    return store, changes


def test_an_object_is_kept_only_while_it_has_a_value():
    store, changes = store_of_sizes()
    for labels in ({}, {"size": ""}, {"size": "large"}, {}):
        store.put(named("a", "", **labels))
    store.delete(named("a", ""))
    assert changes == [("a", None, ""), ("a", "", "large"), ("a", "large", None)]
    assert store.items == {}


def test_a_new_list_removes_what_it_lacks_and_keeps_an_object_that_was_created_again():
    store, changes = store_of_sizes()
    for name, uid in (("gone", "1"), ("again", "2"), ("again", "3")):
        store.put(named(name, uid, size=uid))
    store.keep_only({"3"}, version=1)
    assert (store.items, changes[-1]) == ({"again": "3"}, ("gone", "1", None))
