"""The cluster as the watches show it. It does no I/O itself."""

from collections.abc import Callable, Set
from dataclasses import replace

from gpudeck.dialects.rivals import names_any_card
from gpudeck.kube.objects import Metadata, Node, Pod, Taint
from gpudeck.model.settings import Settings
from gpudeck.placement.engine import Engine
from gpudeck.placement.holds import Holds
from gpudeck.placement.ledger import Host, Ledger
from gpudeck.scheduler.heartbeats import Heartbeats
from gpudeck.scheduler.learning import Learner
from gpudeck.scheduler.reading import claim_of, holding_of, host_of, may_be_ours

AGENT_IS_SILENT = "gpudeck's agent on the node is silent"


class View:
    def __init__(self, settings: Settings, *, hears_heartbeats: bool = False) -> None:
        self.settings = settings
        self.ledger = Ledger()
        self.holds = Holds(self.ledger)
        self.learner = Learner(self.ledger, settings)
        self.engine = Engine(self.ledger, self.learner.pack)
        self.nodes = _Nodes(self)
        self.pods = _Pods(self)
        self.heartbeats = Heartbeats(self.nodes.review)
        self._hears_heartbeats = hears_heartbeats
        self.on_change: Callable[[], None] = lambda: None
        self.on_scheduled_or_gone: Callable[[str], None] = lambda uid: None

    def is_silent(self, node: str) -> bool:
        return self._hears_heartbeats and not self.heartbeats.is_alive(node)


class _Nodes:
    def __init__(self, view: View) -> None:
        self.soft_taints: dict[str, list[Taint]] = {}
        """Only for the nodes that have any."""
        self.changed: dict[str, Node] = {}
        """Those that may suit other pods than before. Whoever acts on that empties it."""
        self._view = view
        self._known: dict[str, tuple[Node, Host]] = {}

    def put(self, item: Node) -> None:
        name, metadata = item.metadata.name, item.metadata
        self.soft_taints.pop(name, None)
        if soft := [taint for taint in item.spec.taints if taint.effect == "PreferNoSchedule"]:
            self.soft_taints[name] = soft
        node = Node(Metadata(name, uid=metadata.uid, labels=metadata.labels), item.spec)
        known = node, host_of(item, self._view.settings)
        if self._known.get(name) != known:
            self._known[name] = known
            self.review(name)

    def review(self, name: str) -> None:
        if name in self._known:
            self.changed[name], host = self._known[name]
            if host.cards and not host.closed and self._view.is_silent(name):
                host = replace(host, closed=AGENT_IS_SILENT)
            self._view.ledger.put_host(host)
            self._view.on_change()

    def delete(self, item: Node) -> None:
        self._remove(item.metadata.name)

    def keep_only(self, uids: Set[str], *, version: int) -> None:
        for name in [
            name for name, (node, _) in self._known.items() if node.metadata.uid not in uids
        ]:
            self._remove(name)

    def _remove(self, name: str) -> None:
        for by_name in (self._known, self.changed, self.soft_taints):
            by_name.pop(name, None)
        self._view.ledger.remove_host(name)


class _Pods:
    def __init__(self, view: View) -> None:
        self.unbound: dict[str, Pod] = {}
        """The pods that wait for this scheduler, by UID."""
        self._view = view

    def put(self, item: Pod) -> None:
        view, uid = self._view, item.metadata.uid
        is_new = uid not in self.unbound and (uid not in view.ledger.claims or uid in view.holds)
        if (
            is_new
            and (item.spec.node_name or may_be_ours(item, view.settings))
            and names_any_card(item.containers)
        ):
            view.learner.see(item)
        if item.is_finished:
            self.delete(item)
        elif item.spec.node_name:
            self._stop_waiting(uid)
            view.holds.saw_bound(uid, claim_of(item, holding_of(item, view.settings)))
        else:
            if may_be_ours(item, view.settings):
                self.unbound[uid] = item
            view.holds.saw_unbound(uid, version=item.metadata.version)
        view.on_change()

    def delete(self, item: Pod) -> None:
        self._stop_waiting(item.metadata.uid)
        claim = self._view.ledger.claims.get(item.metadata.uid)
        self._view.learner.pack.demand.left += bool(claim and claim.charges)
        self._view.holds.saw_gone(item.metadata.uid)
        self._view.on_change()

    def keep_only(self, uids: Set[str], *, version: int) -> None:
        for uid in self.unbound.keys() - uids:
            self._stop_waiting(uid)
        self._view.holds.saw_only(uids, version=version)
        self._view.learner.end_of_list()
        self._view.on_change()

    def newest(self, pod: Pod) -> Pod:
        """kube-scheduler's watch may be ahead of ours or behind it."""
        known = self.unbound.get(pod.metadata.uid)
        return known if known and known.metadata.version > pod.metadata.version else pod

    def _stop_waiting(self, uid: str) -> None:
        self.unbound.pop(uid, None)
        self._view.on_scheduled_or_gone(uid)
