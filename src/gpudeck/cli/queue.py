"""`gpudeck queue`."""

from dataclasses import asdict

from gpudeck import api
from gpudeck.cli import output
from gpudeck.cli.options import AS_KUBECTL, AllNamespaces, Connection, Namespace, Output


def queue(
    *,
    namespace: Namespace = None,
    all_namespaces: AllNamespaces = False,
    output_format: Output = None,
    connection: Connection = AS_KUBECTL,
) -> None:
    """List the waiting pods and gangs, in the order in which they get free room.

    Args:
        namespace: Only this namespace's entries. They keep their positions in the whole queue.
        all_namespaces: Every entry that you may read, which is the default.
    """
    waiting = api.queue(namespace=None if all_namespaces else namespace, **asdict(connection))
    if output.dumped(waiting, output_format):
        return
    rows = [
        [
            *map(str, (entry.position, entry.namespace, entry.name, entry.pods)),
            *(entry.team or "-", str(entry.priority), entry.cause),
        ]
        for entry in waiting.entries
    ]
    if rows:
        headings = ["POSITION", "NAMESPACE", "NAME", "PODS", "TEAM", "PRIORITY", "WHY IT WAITS"]
        output.show(output.table(headings, rows))
    if (others := waiting.length - len(rows)) > 0:
        output.show(f"Other namespaces have {others:,} of the {waiting.length:,} entries.")
    elif not rows:
        output.show("No pod waits.")
