"""The pods on this node that hold cards."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

from gpudeck.dialects.delivery import VISIBLE_DEVICES
from gpudeck.dialects.holdings import Holding, as_delivered, read_holding
from gpudeck.kube.objects import Pod
from gpudeck.model.adoptions import Adoptions
from gpudeck.model.cards import Card
from gpudeck.model.grants import GRANT_ANNOTATION, Charge, Share
from gpudeck.model.settings import Settings


@dataclass(frozen=True)
class Tenant:
    pod: Pod
    charge: Charge

    def owns(self, cgroup: str) -> bool:
        """A cgroup's path has the container's ID or the pod's UID, which systemd respells."""
        uid = self.pod.metadata.uid
        return any(mark in cgroup for mark in (uid, uid.replace("-", "_"), *self.pod.container_ids))


class Tenants:
    """An observer of the node's pods."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._holdings: dict[str, tuple[Pod, Holding]] = {}
        self._corrections: dict[str, tuple[Charge, ...]] = {}

    @property
    def uids(self) -> Set[str]:
        return self._holdings.keys()

    def on(self, uuid: str, index: int) -> list[Tenant]:
        return [tenant for tenant in self._everyone() if tenant.charge.card in (uuid, index, None)]

    def adopt(
        self, recorded: Callable[[str], Mapping[str, Mapping[str, str]]], cards: Sequence[Card]
    ) -> Adoptions:
        """Goes by the variables that the kubelet `recorded`, where annotations differ."""
        uuids, indexes = (
            {card.index: card.uuid for card in cards},
            {card.uuid: card.index for card in cards},
        )
        corrected = {}
        for uid, (pod, holding) in self._holdings.items():
            if not holding.charges or GRANT_ANNOTATION in pod.metadata.annotations:
                continue
            variables = {name: dict(given) for name, given in recorded(uid).items()}
            for container in pod.containers:
                # A pod's own value outranks its plugin's.
                if (own := container.source_of(VISIBLE_DEVICES)) is not None:
                    variables.setdefault(container.name, {})[VISIBLE_DEVICES] = own
            truth = as_delivered(variables, pod.containers, cards, self._settings) or ()
            noted = {
                (uuids.get(each.card) if isinstance(each.card, int) else each.card, each.memory_mib)
                for each in holding.charges
            }
            if truth and {(each.card, each.memory_mib) for each in truth} != noted:
                corrected[uid] = tuple(
                    Share(str(each.card), indexes[str(each.card)], *each[1:]) for each in truth
                )
        adoptions = Adoptions.of(corrected)
        self._corrections = adoptions.charges()
        return adoptions

    @property
    def held_uuids(self) -> set[str]:
        return {each.charge.card for each in self._everyone() if isinstance(each.charge.card, str)}

    def put(self, item: Pod) -> None:
        holding = read_holding(item.metadata.annotations, item.containers, self._settings)
        self._holdings[item.metadata.uid] = item, holding

    def delete(self, item: Pod) -> None:
        self._holdings.pop(item.metadata.uid, None)

    def keep_only(self, uids: Set[str], *, version: int) -> None:
        self._holdings = {uid: each for uid, each in self._holdings.items() if uid in uids}

    def _everyone(self) -> Iterator[Tenant]:
        for uid, (pod, holding) in self._holdings.items():
            for charge in self._corrections.get(uid, holding.charges):
                yield Tenant(pod, charge)
