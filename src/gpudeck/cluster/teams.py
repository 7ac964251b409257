"""The teams, and which one each namespace belongs to."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Set

from gpudeck.cluster.team_objects import TeamObject, team_of
from gpudeck.kube.objects import Metadata, Object
from gpudeck.kube.selectors import selects
from gpudeck.model.errors import InputError
from gpudeck.model.teams import Team


class Teams:
    """An observer of the Teams. `namespaces` observes the Namespaces."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.by_name: dict[str, Team] = {}
        self.objects: dict[str, TeamObject] = {}
        self.errors: dict[str, str] = {}
        """Why a team's budgets cannot be read. Every card is closed to it."""
        self.namespaces = _Namespaces(self._match_namespace)
        self.members: defaultdict[str, set[str]] = defaultdict(set)
        """By team, the namespaces that count against it."""
        self._claims: dict[str, list[str]] = {}
        self._on_change = on_change

    @property
    def claims(self) -> Mapping[str, list[str]]:
        """By namespace, the teams that name or select it. The first one has it."""
        return self._claims

    def of(self, namespace: str) -> Team | None:
        claims = self._claims.get(namespace)
        return self.by_name[claims[0]] if claims else None

    def are_together(self, namespace: str, other: str) -> bool:
        """The namespaces of no team are together too."""
        return self.of(namespace) is self.of(other)

    def may_select(self, namespace: str) -> bool:
        """Whether it is of no team only because its labels have not been seen yet."""
        is_unknown = namespace not in self.namespaces.known and namespace not in self._claims
        return is_unknown and any(each.spec.namespace_selector for each in self.objects.values())

    def put(self, item: TeamObject) -> None:
        name = item.metadata.name
        before, self.objects[name] = self.objects.get(name), item
        if before and (before.metadata.uid, before.spec) == (item.metadata.uid, item.spec):
            return
        self.errors.pop(name, None)
        try:
            self.by_name[name] = team_of(item)
        except InputError as error:
            self.by_name[name], self.errors[name] = Team(name, ()), str(error)
        self._match_team(name)

    def delete(self, item: TeamObject) -> None:
        if self.objects.pop(name := item.metadata.name, None):
            self._match_team(name)
            for by_name in (self.by_name, self.errors, self.members):
                by_name.pop(name, None)

    def keep_only(self, uids: Set[str], *, version: int) -> None:
        for gone in [each for each in self.objects.values() if each.metadata.uid not in uids]:
            self.delete(gone)

    def _match_team(self, name: str) -> None:
        namespaces = {each for each, claims in self._claims.items() if name in claims}
        if written := self.objects.get(name):
            namespaces.update(written.spec.namespaces)
            if written.spec.namespace_selector:
                namespaces.update(self.namespaces.known)
        for namespace in namespaces:
            self._match(namespace, {name, *self._claims.get(namespace, ())})
        self._on_change()

    def _match_namespace(self, namespace: str) -> None:
        self._match(namespace, self.objects.keys())
        if self.objects:
            self._on_change()

    def _match(self, namespace: str, teams: Set[str]) -> None:
        """A team that names the namespace comes before one that selects it, and then the older."""
        known, ranked = self.namespaces.known.get(namespace), []
        for each in filter(None, map(self.objects.get, teams)):
            is_named = namespace in each.spec.namespaces
            if is_named or (known and selects(each.spec.namespace_selector, known.labels)):
                created = each.metadata.creation_timestamp
                ranked.append((not is_named, created is None, created or "", each.metadata.name))
        if before := self._claims.pop(namespace, None):
            self.members[before[0]].discard(namespace)
        if ranked:
            self._claims[namespace] = [name for *_, name in sorted(ranked)]
            self.members[self._claims[namespace][0]].add(namespace)


class _Namespaces:
    def __init__(self, on_change: Callable[[str], None]) -> None:
        self.known: dict[str, Metadata] = {}
        self._on_change = on_change

    def put(self, item: Object) -> None:
        name = item.metadata.name
        labels = item.metadata.labels | {"kubernetes.io/metadata.name": name}
        if (kept := Metadata(name, uid=item.metadata.uid, labels=labels)) != self.known.get(name):
            self.known[name] = kept
            self._on_change(name)

    def delete(self, item: Object) -> None:
        if self.known.pop(item.metadata.name, None):
            self._on_change(item.metadata.name)

    def keep_only(self, uids: Set[str], *, version: int) -> None:
        for gone in [each for each in self.known.values() if each.uid not in uids]:
            self.delete(Object(gone))
