"""An index of the ledger's allocations by what other pods' rules look for."""

from collections.abc import Hashable, Iterable, Iterator, Mapping

from gpudeck.model.footprints import AffinityTerm, Footprint, HostPort
from gpudeck.placement.allocations import Allocation, Key

Listing = Mapping[Key, Allocation]

# A term with a namespace selector may come to cover any namespace, so it is filed under this name.
_ANY_NAMESPACE = ""


class Residents:
    def __init__(self) -> None:
        self.by_namespace: dict[str, dict[Key, Allocation]] = {}
        self._by_feature: dict[Hashable, dict[Key, Allocation]] = {}
        """The pods that have each anti-affinity term, each host port, and each claim."""
        self._terms: dict[str, set[AffinityTerm]] = {}
        """The anti-affinity terms that cover each namespace."""
        self.read: set[str] | None = None
        """With a digest, the pods of only these namespaces have their labels and terms here."""
        self.named_by_unread: set[str] = set()
        """The namespaces that the terms of the other pods may cover."""

    def copy(self) -> "Residents":
        twin = Residents()
        twin.by_namespace = {name: held.copy() for name, held in self.by_namespace.items()}
        twin._by_feature = {feature: held.copy() for feature, held in self._by_feature.items()}
        twin._terms = {name: terms.copy() for name, terms in self._terms.items()}
        twin.read = self.read and self.read.copy()
        twin.named_by_unread = self.named_by_unread.copy()
        return twin

    def has_read(self, namespace: str) -> bool:
        return self.read is None or namespace in self.read

    def can_judge(self, terms: Iterable[AffinityTerm]) -> bool:
        """Whether every pod that the terms may name has its labels here."""
        return self.read is None or all(term.stays_within(self.read) for term in terms)

    def with_port(self, port: HostPort) -> Listing:
        """Returns the pods that use the port on any address."""
        return self._by_feature.get((port.protocol, port.number), {})

    def with_claim(self, namespace: str, claim: str) -> Listing:
        return self._by_feature.get(f"{namespace}/{claim}", {})

    def with_term(self, term: AffinityTerm) -> Listing:
        return self._by_feature.get(term, {})

    def terms_near(self, namespace: str) -> Iterator[AffinityTerm]:
        """Yields the anti-affinity terms that may cover the namespace."""
        yield from self._terms.get(namespace, ())
        yield from self._terms.get(_ANY_NAMESPACE, ())

    def add(self, key: Key, allocation: Allocation) -> None:
        if (footprint := allocation.footprint) is None:
            return
        self.by_namespace.setdefault(footprint.namespace, {})[key] = allocation
        for feature in _features(footprint):
            self._by_feature.setdefault(feature, {})[key] = allocation
        for term in footprint.anti_affinity:
            for namespace in _covered(term):
                self._terms.setdefault(namespace, set()).add(term)

    def remove(self, key: Key, allocation: Allocation) -> None:
        if (footprint := allocation.footprint) is None:
            return
        del self.by_namespace[footprint.namespace][key]
        if not self.by_namespace[footprint.namespace]:
            del self.by_namespace[footprint.namespace]
        for feature in _features(footprint):
            del self._by_feature[feature][key]
            if not self._by_feature[feature]:
                del self._by_feature[feature]
        for term in {term for term in footprint.anti_affinity if term not in self._by_feature}:
            for namespace in _covered(term):
                self._terms[namespace].remove(term)
                if not self._terms[namespace]:
                    del self._terms[namespace]


def _features(footprint: Footprint) -> set[Hashable]:
    ports = ((port.protocol, port.number) for port in footprint.host_ports)
    claims = (f"{footprint.namespace}/{claim}" for claim in footprint.claims)
    return {*ports, *claims, *footprint.anti_affinity}


def _covered(term: AffinityTerm) -> frozenset[str]:
    return term.namespaces if term.namespace_selector is None else frozenset([_ANY_NAMESPACE])
