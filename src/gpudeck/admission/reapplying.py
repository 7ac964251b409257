"""Lets an unchanged manifest be applied again to a pod that the webhook has rewritten.

Such an update puts back what the webhook replaced, and a pod's spec may not change. Wherever the
update means what the pod already has, that is kept. A real change is left for the API server to
refuse. Nothing is ever set to a value that the pod did not have.
"""

from contextlib import suppress

from msgspec.structs import replace

from gpudeck.admission.changes import Changes, Json
from gpudeck.admission.claims.grants import set_grant_claims
from gpudeck.admission.mutation import reserved_variables
from gpudeck.admission.ownership import disown_changed_fields
from gpudeck.admission.preloading import keep_limiter
from gpudeck.admission.routing import pinned_affinity
from gpudeck.admission.shape import checked_pod
from gpudeck.admission.tolerations import missing_keys
from gpudeck.delivery.dra import claims_in
from gpudeck.dialects import native
from gpudeck.dialects.options import read_claimed
from gpudeck.dialects.parse import per_card_resources, read_request
from gpudeck.dialects.runtime import VISIBLE_DEVICES
from gpudeck.dialects.translation import NOTE_ANNOTATION
from gpudeck.kube.objects import Container, Pod, Resources
from gpudeck.model.errors import InputError
from gpudeck.model.requests import Ask
from gpudeck.model.settings import Settings


def keep_rewritten_fields(written: Json, earlier: Json, settings: Settings) -> Changes:
    pod, old, changes = checked_pod(written), checked_pod(earlier), Changes()
    if old.spec.scheduler_name not in settings.profiles:
        return _keep_cards_hidden(written, earlier)
    spec, old_spec = written.get("spec", {}), earlier["spec"]
    with suppress(InputError):
        claimed = read_claimed(old.metadata.annotations)
        set_grant_claims(
            written, claims_in(old), changes, dropped=claimed.claims if claimed else ()
        )
        request = read_request(old.metadata.annotations, old.containers, settings)
        asks = {ask.container: ask for ask in request.asks}
        parsed = {each.name: each for each in pod.containers}
        for group in ("initContainers", "containers"):
            before = {each["name"]: each for each in old_spec.get(group, [])}
            for position, container in enumerate(spec.get(group, [])):
                if (name := container["name"]) in before:
                    path, ask = f"/spec/{group}/{position}", asks.get(name)
                    _keep_variables(path, container, before[name], ask, changes)
                    if _means_the_same(parsed[name], ask, old, settings):
                        _drop_per_card_resources(path, container, settings, changes)
    keep_limiter(spec, old_spec, changes)

    if pod.spec.scheduler_name != old.spec.scheduler_name:
        changes.set("/spec/schedulerName", old.spec.scheduler_name)
    if added := [
        key
        for key in missing_keys(pod.spec, settings)
        if key not in missing_keys(old.spec, settings)
    ]:
        kept = [each for each in old_spec["tolerations"] if each.get("key") in added]
        own = [each for each in spec.get("tolerations", []) if each not in old_spec["tolerations"]]
        is_same = not own and len(spec.get("tolerations", [])) + len(kept) == len(
            old_spec["tolerations"]
        )
        changes.set(
            "/spec/tolerations",
            old_spec["tolerations"] if is_same else [*spec.get("tolerations", []), *kept],
        )
    if pod.spec.node_name and pinned_affinity(spec) == old_spec.get("affinity"):
        if spec.get("affinity") != old_spec["affinity"]:
            changes.set("/spec/affinity", old_spec["affinity"])
        if not old.spec.node_name:
            changes.remove("/spec/nodeName")
    disown_changed_fields(written, changes)
    return changes


def _keep_cards_hidden(written: Json, earlier: Json) -> Changes:
    """For a pod of another scheduler, in which the webhook has only hidden the cards."""
    changes = Changes()
    for group in ("initContainers", "containers"):
        before = {old["name"]: old for old in earlier.get("spec", {}).get(group, [])}
        for position, container in enumerate(written.get("spec", {}).get(group, [])):
            if old := before.get(container["name"]):
                _keep_variables(f"/spec/{group}/{position}", container, old, None, changes)
    disown_changed_fields(written, changes)
    return changes


def _keep_variables(
    path: str, container: Json, old: Json, ask: Ask | None, changes: Changes
) -> None:
    reserved = reserved_variables(ask) if ask else {VISIBLE_DEVICES}
    now, before = container.get("env", []), old.get("env", [])
    own_now, own_before = (
        [each for each in env if each["name"] not in reserved] for env in (now, before)
    )
    if now != before and own_now == own_before:
        changes.set(f"{path}/env", before)


def _means_the_same(container: Container, ask: Ask | None, old: Pod, settings: Settings) -> bool:
    """The update has merged the manifest's amounts with the totals that were made from them."""
    annotations = {
        key: value for key, value in old.metadata.annotations.items() if key != NOTE_ANNOTATION
    }
    # Of the native resources, only compute can have been written beside per-card amounts.
    for written in ((), (native.COMPUTE,)):
        limits = {
            name: amount
            for name, amount in container.limits.items()
            if name in written or not name.startswith(native.PREFIX)
        }
        with suppress(InputError):
            alone = replace(container, resources=Resources(limits))
            if read_request(annotations, [alone], settings).asks in ((), (ask,)):
                return True
    return False


def _drop_per_card_resources(
    path: str, container: Json, settings: Settings, changes: Changes
) -> None:
    dropped = per_card_resources(settings)
    for side in ("limits", "requests"):
        present = container.get("resources", {}).get(side, {})
        if not dropped.isdisjoint(present):
            kept = {name: amount for name, amount in present.items() if name not in dropped}
            changes.set(f"{path}/resources/{side}", kept)
