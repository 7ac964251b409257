"""Label selectors, node selectors and tolerations."""

import re

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def _meets(labels, requirement):
    value = labels.get(requirement["key"])
    values = requirement.get("values", [])
    match requirement["operator"]:
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case _ if not re.fullmatch(r"\d+", value or ""):
            return False
        case "Gt":
            return int(value) > int(values[0])
        case _:
            return int(value) < int(values[0])


def selects(selector, labels):
    """An absent selector selects nothing, and an empty one everything."""
    return (
        selector is not None
        and selector.get("matchLabels", {}).items() <= labels.items()
        and all(_meets(labels, needed) for needed in selector.get("matchExpressions", []))
    )


def selector_of(term, own_labels):
    """Returns a term's or a constraint's selector, narrowed by the pod's own label values."""
    if (selector := term.get("labelSelector")) is None:
        return None
    added = [
        {"key": key, "operator": operator, "values": [own_labels[key]]}
        for field, operator in (("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn"))
        for key in term.get(field, [])
        if key in own_labels
    ]
    return selector | {"matchExpressions": [*selector.get("matchExpressions", []), *added]}


def selects_node(node_selector, labels, name):
    """An absent node selector allows every node, and an empty term allows none."""
    return node_selector is None or any(
        (term.get("matchExpressions") or term.get("matchFields"))
        and all(_meets(labels, needed) for needed in term.get("matchExpressions", []))
        and all(_meets({"metadata.name": name}, needed) for needed in term.get("matchFields", []))
        for term in node_selector["nodeSelectorTerms"]
    )


def tolerates(tolerations, taint):
    return any(
        toleration.get("effect", "") in ("", taint["effect"])
        and toleration.get("key", "") in ("", taint["key"])
        and (
            toleration.get("operator") == "Exists"
            or toleration.get("value", "") == taint.get("value", "")
        )
        for toleration in tolerations
    )
