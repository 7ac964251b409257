"""The webhook's HTTP routes."""

from collections.abc import Awaitable, Callable, Set
from functools import partial
from http import HTTPStatus
from typing import Any

import msgspec
from aiohttp import web

from gpudeck.admission.changes import Changes, Json
from gpudeck.admission.claims.requests import note_shares
from gpudeck.admission.claims.translation import fetch_objects, translate_claims
from gpudeck.admission.mutation import advise, hide_cards, prepare_pod
from gpudeck.admission.quotas import check_quotas
from gpudeck.admission.reapplying import keep_rewritten_fields
from gpudeck.admission.routing import route_cpu_pod
from gpudeck.admission.shape import checked_pod
from gpudeck.kube.client import Client
from gpudeck.kube.errors import KubeError
from gpudeck.model.errors import InputError
from gpudeck.model.settings import Settings

# Any pod can reach the webhook. A review holds two objects, each of at most 3 MiB.
MAX_REVIEW_BYTES = 8 << 20


class _Question(msgspec.Struct, rename="camel"):
    uid: str
    object: dict[str, Any]
    old_object: dict[str, Any] | None = None


class _Review(msgspec.Struct):
    request: _Question


def routes(
    client: Client, settings: Settings, *, offered: Callable[[], Set[str]]
) -> list[web.RouteDef]:
    """`offered` gives the resources that other plugins serve."""

    async def mutate(asked: _Question) -> Changes:
        changes = prepare_pod(asked.object, settings, offered=offered())
        await check_quotas(client, asked.object, settings)
        return changes

    async def claims(asked: _Question) -> Changes:
        objects = await fetch_objects(client, checked_pod(asked.object), settings)
        return translate_claims(asked.object, objects, settings)

    async def templates(asked: _Question) -> Changes:
        return note_shares(asked.object, settings, is_new=asked.old_object is None)

    async def cpu_pods(asked: _Question) -> Changes:
        return route_cpu_pod(asked.object, settings)

    async def warn(asked: _Question) -> Changes:
        return advise(asked.object, settings, offered=offered())

    async def reapply(asked: _Question) -> Changes:
        return keep_rewritten_fields(asked.object, asked.old_object or {}, settings)

    async def hide(asked: _Question) -> Changes:
        return hide_cards(asked.object, asked.old_object)

    reviews = {"/mutate": mutate, "/advise": warn, "/reapply": reapply, "/hide": hide}
    reviews |= {"/claims": claims, "/claim-templates": templates, "/cpu-pods": cpu_pods}
    return [web.post(path, partial(_review, decide)) for path, decide in reviews.items()]


async def _review(
    decide: Callable[[_Question], Awaitable[Changes]], request: web.Request
) -> web.Response:
    body = await request.clone(client_max_size=MAX_REVIEW_BYTES).read()
    try:
        question = msgspec.json.decode(body, type=_Review).request
        response = _allowed(await decide(question))
    except InputError as error:
        response = {
            "allowed": False,
            "status": {"code": HTTPStatus.BAD_REQUEST, "message": str(error)},
        }
    except KubeError as error:
        raise web.HTTPServiceUnavailable(text=str(error)) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise web.HTTPBadRequest(text=f"this is no AdmissionReview of a pod: {error}") from None
    review = {
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "response": {"uid": question.uid, **response},
    }
    return web.Response(body=msgspec.json.encode(review), content_type="application/json")


def _allowed(changes: Changes) -> Json:
    response: Json = {"allowed": True, "warnings": changes.warnings}
    if changes.patch:
        # Bytes are encoded as base64, which is the form that the API server wants.
        response |= {"patchType": "JSONPatch", "patch": msgspec.json.encode(changes.patch)}
    return response
