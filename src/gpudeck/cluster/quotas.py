"""The ResourceQuotas that have keys for gpudeck to hold, and what they leave to a pod."""

from collections.abc import Callable, Iterator, Mapping, Set

from gpudeck.dialects.quotas import GRANTED_MEMORY, Hard, held_keys
from gpudeck.kube.quotas import Quota
from gpudeck.model.quotas import QuotaUse
from gpudeck.model.reasons import Reason, ReasonCode
from gpudeck.model.settings import Settings
from gpudeck.model.teams import Unit
from gpudeck.placement.ledger import Ledger
from gpudeck.placement.needs import Cap


class Quotas:
    """An observer of them all."""

    def __init__(self, ledger: Ledger, settings: Settings, on_change: Callable[[], None]) -> None:
        self._ledger = ledger
        self._settings = settings
        self._on_change = on_change
        self._by_namespace: dict[str, dict[str, tuple[Quota, Mapping[str, Hard]]]] = {}

    def over(self, ledger: Ledger) -> "Quotas":
        """The same quotas, against another ledger's use."""
        twin = Quotas(ledger, self._settings, lambda: None)
        twin._by_namespace = self._by_namespace
        return twin

    def caps(self, namespace: str, use: QuotaUse) -> Iterator[Cap]:
        for quota, held in self._by_namespace.get(namespace, {}).values():
            for key, wanted in use.amounts if quota.counts(dict(use.scopes)) else ():
                if hard := held.get(key):
                    left = hard.amount - (used := self._used(quota, key))
                    if key == GRANTED_MEMORY or wanted > left:
                        yield self._cap(quota, hard, used, left if key == GRANTED_MEMORY else 0)

    def put(self, item: Quota) -> None:
        namespace, name = item.metadata.namespace, item.metadata.name
        if not (held := held_keys(item.spec.hard, self._settings)):
            self.delete(item)
            return
        quotas = self._by_namespace.setdefault(namespace, {})
        before, quotas[name] = quotas.get(name), (item, held)
        # Its status changes with every pod.
        if before is None or before[0].spec != item.spec:
            self._on_change()

    def delete(self, item: Quota) -> None:
        quotas = self._by_namespace.get(item.metadata.namespace, {})
        if quotas.pop(item.metadata.name, None):
            if not quotas:
                del self._by_namespace[item.metadata.namespace]
            self._on_change()

    def keep_only(self, uids: Set[str], *, version: int) -> None:
        known = [quota for each in self._by_namespace.values() for quota, _ in each.values()]
        for gone in (each for each in known if each.metadata.uid not in uids):
            self.delete(gone)

    def _used(self, quota: Quota, key: str) -> int:
        holdings, namespace, used = self._ledger.holdings, quota.metadata.namespace, 0
        for use, pods in holdings.pods_by_use.get(namespace, {}).items():
            if (amount := dict(use.amounts).get(key)) and quota.counts(dict(use.scopes)):
                granted_mib = holdings.granted_mib_by_use[namespace][use]
                used += granted_mib if key == GRANTED_MEMORY else pods * amount
        return used

    def _cap(self, quota: Quota, hard: Hard, used: int, left: int) -> Cap:
        message = (
            f"the pod would pass the quota {quota.metadata.name}: "
            f"{hard.in_units(used):,} of {hard.in_units(hard.amount):,} {hard.written} are used"
        )
        models = frozenset(self._ledger.table.models)
        return Cap(Unit.GRANTED, left, models, Reason(ReasonCode.OVER_QUOTA, message))
