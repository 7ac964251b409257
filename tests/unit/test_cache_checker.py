"""The comparison of a cache with the API server, over a process that writes prepared dumps."""

import json
import signal
from types import SimpleNamespace

import pytest

from tests.faults import caches
from tests.faults.caches import QUEUE, Comparison, Place, read_dump


def pod_line(name):
    return f"\tname: {name}, namespace: a, uid: uid-{name}, phase: Pending, nominated node: \n"


def dump_of(places):
    """Returns the text that kube-scheduler logs. `places` gives each pod's node, by name."""
    queue = "".join(pod_line(name) for name, where in places.items() if where == QUEUE)
    nodes = "".join(
        f"\tNode name: {node}\n\tDeleted: false\n\tScheduled Pods(number: 1):\n"
        + "".join(pod_line(name) for name, where in places.items() if where == node)
        + f"\tNominated Pods(number: 1):\n{pod_line('nominated')}\t\n"
        for node in "ab"
    )
    pods = f"<\n{queue} >" if queue else '""'
    return (
        f'I1231 dumper.go:53] "Dump of cached NodeInfo" nodes=<\n{nodes} >\n'
        "I1231 other.go:1] another line\n"
        f'I1231 dumper.go:63] "Dump of scheduling queue" summary="activeQ:0" pods={pods}\n'
    )


def test_a_dump_is_read_only_once_it_is_whole():
    text = dump_of({"one": "a", "two": "b", "three": QUEUE})
    assert read_dump(text) == {
        Place("one", "uid-one", "a"),
        Place("two", "uid-two", "b"),
        Place("three", "uid-three", QUEUE),
    }
    assert [read_dump(text[:length]) for length in range(len(text))] == [None] * len(text)


class ApiServer:
    def __init__(self, places):
        self.places = dict(places)

    async def create(self, path, manifest):
        self.places[manifest["metadata"]["name"]] = manifest["spec"]["nodeName"]

    async def call(self, method, path, *body, **options):
        if method == "DELETE":
            del self.places[path.rpartition("/")[2]]
        items = [
            {
                "metadata": {"name": name, "uid": f"uid-{name}"},
                "spec": {} if where == QUEUE else {"nodeName": where},
            }
            for name, where in self.places.items()
        ]
        return json.dumps({"items": items})


HELD = {"bound": "a", "waiter": QUEUE}


@pytest.mark.parametrize(
    ("cached", "lagging_dumps", "is_leading", "expected"),
    [
        pytest.param(HELD, 0, True, [], id="the same"),
        pytest.param({"bound": "a"}, 0, False, [], id="a standby"),
        pytest.param(HELD, 3, True, [], id="lag"),
        pytest.param(HELD, 10**6, True, ["has stopped following the pods"], id="no progress"),
        pytest.param({}, 0, True, ["lacks bound on a"], id="a lost pod"),
        pytest.param(HELD | {"gone": "b"}, 0, True, ["keeps gone in b"], id="a lost deletion"),
        pytest.param(HELD | {"waiter": "b"}, 0, True, ["keeps waiter in b"], id="never bound"),
        pytest.param(HELD, 0, False, ["keeps waiter in the queue"], id="a standby with a queue"),
        pytest.param(
            {"bound": "b"}, 0, True, ["lacks bound on a", "keeps bound in b"], id="another node"
        ),
    ],
)
async def test_only_lag_is_tolerated(
    cached, lagging_dumps, is_leading, expected, tmp_path, monkeypatch
):
    server, dumps = ApiServer(HELD), []
    process = SimpleNamespace(name="it", pid=None, log=tmp_path / "log")
    process.log.touch()

    def write_dump(pid, number):
        assert number == signal.SIGUSR2
        markers = {name: node for name, node in server.places.items() if name not in HELD}
        dumps.append(dump_of({} if len(dumps) < lagging_dumps else cached | markers))
        with process.log.open("a") as log:
            log.write(dumps[-1])

    async def leads():
        return is_leading

    monkeypatch.setattr(caches, "os", SimpleNamespace(kill=write_dump, SEEK_END=2))
    monkeypatch.setattr(caches, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(caches, "PATIENCE_SECONDS", 0.1 if expected and lagging_dumps else 60)
    comparison = Comparison(server, process, leads, surplus_lasts_s=0.1)
    assert await comparison.differences(marker_node="a") == [f"it {line}" for line in expected]
