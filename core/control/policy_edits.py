"""Decides what an edit of the policy does. None brings back a removed key or tenant."""

from collections.abc import Collection, Iterator
from typing import Any

from msgspec.structs import replace

from ...schemas.policy import OPEN_TENANT, InvalidPolicy, Policy, Tenant, parse_policy
from ...schemas.wire import NEWEST_VERSION, PolicyRecord
from .keys import KeyRing

_Json = dict[str, Any]


class Conflict(InvalidPolicy):
    """The edit is valid by itself, but would undo another."""


def next_revision(
    last: PolicyRecord | None, before: Policy, after: Policy, ring: KeyRing, now: float
) -> PolicyRecord:
    """The record that puts `after` in force, and notes the keys and tenants that it removes."""
    old_keys, new_keys = before.tenant_by_key_hash, after.tenant_by_key_hash
    for key, name in new_keys.items():
        if key not in old_keys and ring.is_removed(key):
            setting = f"tenants.{name}.keys"
            why = "adds a key that was removed, and such a key never works again. Use a new one"
            raise Conflict(setting, f"`{setting}` {why}.")
    last = last or PolicyRecord(NEWEST_VERSION, {})
    # Without tenants, all work is the open tenant's. A policy that names it takes that work over.
    gone = (before.tenants.keys() or {OPEN_TENANT}) - after.tenants.keys()
    if not (before.tenants or after.tenants):
        gone = set()
    return replace(
        last,
        v=NEWEST_VERSION,
        revision=last.revision + 1,
        policy=after.as_json(only_stated=True),
        revoked=tuple(key for key in old_keys if key not in new_keys),
        removed=last.removed | {name: (*last.removed.get(name, ()), now) for name in gone},
    )


def first_revision(earlier: PolicyRecord, with_keys: Collection[str], now: float) -> PolicyRecord:
    """Upgrades a policy from before 0.2.0, which noted no removed tenants or keys.

    `with_keys` has the tenants for which named keys were ever made.
    """
    in_force, in_file = (each.get("tenants", {}) for each in (earlier.policy, earlier.file or {}))
    gone = {*with_keys, *in_file} - in_force.keys()
    return replace(earlier, v=NEWEST_VERSION, revision=1, removed=dict.fromkeys(gone, (now,)))


def apply_edit(before: Policy | None, after: Policy, in_force: Policy) -> Policy:
    """Changes only what differs between the file `before` and `after`.

    `before` is None if that text is not known.
    """
    if before is None:
        return _replace_whole(after, in_force)
    if before.as_json() == in_force.as_json():
        return after
    return _merge(before.as_json(), after.as_json(), in_force.as_json())


def apply_removals(before: Policy, after: Policy, in_force: Policy) -> Policy:
    """Takes away the tenants, keys and rights that the file has lost, and changes nothing else."""
    settings = in_force.as_json(only_stated=True)
    for name in before.tenants.keys() & in_force.tenants.keys():
        old, new, now = before.tenants[name], after.tenants.get(name), in_force.tenants[name]
        if new is None:
            del settings["tenants"][name]
            continue
        tenant = settings["tenants"][name]
        if lost := set(old.keys) - set(new.keys):
            tenant["keys"] = [key for key in now.keys if key not in lost]
        if new.models not in (None, old.models):
            tenant["models"] = [
                n for n in new.models or () if now.models is None or n in now.models
            ]
        for right in ("admin", "webhook", "topics"):
            if getattr(old, right) and getattr(old, right) != getattr(new, right):
                tenant.pop(right, None)
    return parse_policy(settings)


def changed_settings(before: Policy, after: Policy) -> list[str]:
    def differences(old: object, new: object, path: str) -> Iterator[str]:
        if isinstance(old, dict) and isinstance(new, dict):
            for name in old | new:
                yield from differences(old.get(name), new.get(name), f"{path}.{name}")
        elif old != new:
            yield path[1:]

    return list(differences(before.as_json(), after.as_json(), ""))


def _replace_whole(after: Policy, in_force: Policy) -> Policy:
    for name in after.tenants.keys() | in_force.tenants.keys():
        ours, theirs = (each.tenants.get(name, Tenant()).keys for each in (after, in_force))
        if set(ours) != set(theirs):
            raise _conflict(f"tenants.{name}.keys", "differs from the keys in force")
        if name not in after.tenants:
            # It may have named keys, which would be revoked with it.
            raise _conflict(f"tenants.{name}", "is in force, but not in the file")
    return after


def _merge(before: _Json, after: _Json, in_force: _Json) -> Policy:
    for name, old in before["tenants"].items():
        if name not in in_force["tenants"] and after["tenants"].get(name, old) != old:
            raise _conflict(f"tenants.{name}", "was edited, but an admin has removed that tenant")
    for name in (after["tenants"].keys() & in_force["tenants"].keys()) - before["tenants"].keys():
        before["tenants"][name] = Tenant().model_dump(mode="json", exclude_none=True)
    for name in before["lanes"].keys() - after["lanes"].keys():
        after["lanes"][name] = {}
    try:
        return parse_policy(_merged(before, after, in_force))
    except InvalidPolicy as error:
        raise Conflict(error.key, f"Together with the policy in force: {error}") from None


def _merged(before: _Json, after: _Json, in_force: _Json) -> _Json:
    result = dict(in_force)
    for name in before | after:
        old, new, now = before.get(name), after.get(name), in_force.get(name)
        if new == old:
            continue
        if new is None:
            result.pop(name, None)
        elif isinstance(new, dict) and isinstance(now, dict):
            result[name] = _merged(old or {}, new, now)
        elif name == "keys" and isinstance(new, list):
            gone = set(old or ()) - (set(new) & set(now or ()))
            result[name] = [key for key in dict.fromkeys([*new, *(now or ())]) if key not in gone]
        else:
            result[name] = new
    return result


def _conflict(key: str, what: str) -> Conflict:
    advice = "Change the file to agree, or replace the whole policy with `fairlane policy set`."
    return Conflict(key, f"`{key}` {what}. {advice}")
