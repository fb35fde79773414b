"""`${NAME}` in a policy's keys and webhook secrets, which stands for an environment variable."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...schemas.policy import InvalidPolicy

MARK = "${"
_VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")


def expand_secrets(settings: object, environ: Mapping[str, str]) -> bool:
    """Expands the variables in a policy's settings in place, and returns whether it had any."""
    places = list(_with_variables(settings))
    for key, holder, index in places:
        if MARK in _VARIABLE.sub("", holder[index]):
            raise InvalidPolicy(key, f"`{key}` has `${{` that is not of the form `${{NAME}}`.")
        for name in _VARIABLE.findall(holder[index]):
            if not environ.get(name, "").strip():
                raise InvalidPolicy(key, f"`{key}` needs the variable {name}, which is not set.")
        # A secret that was read from a file often ends in a line feed.
        holder[index] = _VARIABLE.sub(lambda found: environ[found[1]].strip(), holder[index])
    refuse_variables(settings)
    return bool(places)


def refuse_variables(settings: object) -> None:
    for key, *_ in _with_variables(settings):
        where = "Variables are expanded only in the --config file and by `fairlane policy set`."
        raise InvalidPolicy(key, f"`{key}` must not hold `${{`. {where}")


def _with_variables(settings: object) -> Iterator[tuple[str, Any, int | str]]:
    """The name and place of each secret with a variable. Validation names any wrong shape."""
    for name, tenant in _table(_table(settings).get("tenants")).items():
        keys, webhook = _table(tenant).get("keys"), _table(_table(tenant).get("webhook"))
        for index, key in enumerate(keys if isinstance(keys, list) else ()):
            if isinstance(key, str) and MARK in key:
                yield f"tenants.{name}.keys[{index}]", keys, index
        if isinstance(secret := webhook.get("secret"), str) and MARK in secret:
            yield f"tenants.{name}.webhook.secret", webhook, "secret"


def _table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
