"""A grammar cannot count the alternatives that a value fits, so those of a `oneOf` must not overlap."""

import json
import re
from itertools import permutations
from typing import Any

from hipfire_adapters.dialects.schema import (
    Effort,
    Schema,
    TooComplexError,
    branches,
    closable,
    constants,
    rewrite,
    types,
)

_STRAY_REFERENCE = re.compile(r'"\$ref": "#/(?!\$defs/|definitions/|properties/)')  # its target stays open


def settled(root: Schema, closing: bool) -> Schema:
    """With `anyOf` for each `oneOf` whose alternatives plainly exclude each other.

    `closing` says that the grammar will leave out the properties that an object merely tolerates.
    """
    text = json.dumps(root)
    if '"oneOf"' not in text or "/oneOf/" in text:  # a reference must keep its target
        return root
    closing = closing and not _STRAY_REFERENCE.search(text)
    effort = Effort(2000 + 4 * len(text))

    def apart(one: Schema, other: Schema) -> bool:
        """Whether nothing that is written for `one` fits `other`."""
        effort.spend(4 + sum(len(x.get(key, ())) for x in (one, other) for key in ("required", "enum")))
        if (common := types(one) & types(other)) != {"object"}:
            return not common
        own, theirs = one.get("properties", {}), other.get("properties", {})
        shut = one.get("additionalProperties", not (closing and closable(one))) is False
        if shut and "patternProperties" not in one and not own.keys() >= set(other.get("required", ())):
            return True
        return any(differ(own.get(key), theirs.get(key)) for key in one.get("required", ()))

    def differ(one: Any, other: Any) -> bool:
        left, right = (constants(x) if isinstance(x, dict) else None for x in (one, other))
        if left is None or right is None:
            return False
        effort.spend(len(left) * len(right))
        return not any(value in right for value in left)

    def settle(node: Schema) -> Schema:
        if "oneOf" not in node or "anyOf" in node:
            return node
        try:
            pairs = permutations([branches(option, root, effort) for option in node["oneOf"]], 2)
            exclusive = all(
                all(apart(one, other) for one in left for other in right) for left, right in pairs
            )
        except TooComplexError:
            return node  # llguidance may still tell
        # llguidance takes OpenAPI's `discriminator` for a constraint, and then refuses recursion.
        rest = {key: value for key, value in node.items() if key not in ("oneOf", "discriminator")}
        return rest | {"anyOf": node["oneOf"]} if exclusive else node

    return rewrite(root, settle)
