"""The models behind a service's names. An answer belongs to the model that gave it."""

import hashlib
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from ..schemas import wire
from ..schemas.errors import FatalError
from .service import Service

# What can run a route, the best first. Every other route needs a model that generates.
_TASKS: dict[str, tuple[str, ...]] = {
    wire.Route.EMBEDDINGS: ("embed",),
    **dict.fromkeys(
        (wire.Route.RERANK, wire.Route.RERANK_V2, wire.Route.SCORE), ("score", "embed")
    ),
}


class ServedModel(msgspec.Struct, frozen=True):
    """An entry of `/v1/models`, as a progress folder keeps it."""

    root: str
    task: str
    fingerprint: dict[str, str | None]
    thinks: bool | None
    max_model_len: int = 0
    # The `service_id` of where it is served.
    service: str = ""

    def is_same(self, other: "ServedModel") -> bool:
        """Whether the two give the same answers, as far as the service can tell.

        Where the digest of the weights or of an adapter is unknown, as an upstream's is, the served
        name and the service count too.
        """
        # Only a model with an adapter has a digest for one.
        if self.fingerprint.keys() != other.fingerprint.keys():
            return False
        pairs = {part: (ours, other.fingerprint[part]) for part, ours in self.fingerprint.items()}
        if any(ours and theirs and ours != theirs for ours, theirs in pairs.values()):
            return False
        is_known = all([*pairs["weights"], *pairs.get("adapter", ())])
        return is_known or (self.root, self.service) == (other.root, other.service)

    def still_is(self, now: "ServedModel") -> bool:
        """Whether this is still the model that is served `now` under its name.

        Workers of several precisions may share a queue. One kind leaving changes nothing.
        """
        ours, theirs = (each.fingerprint.get("precision") for each in (self, now))
        if ours and theirs and set(theirs.split("+")) < set(ours.split("+")):
            now = replace(now, fingerprint=now.fingerprint | {"precision": ours})
        return self.is_same(now)

    def completed_by(self, same: "ServedModel") -> "ServedModel":
        """Adds the digests that only `same` has. The weights' comes and goes with workers."""
        known = {part: digest for part, digest in self.fingerprint.items() if digest}
        return replace(self, fingerprint=same.fingerprint | known)


# The models by each name that the caller may use, aliases included.
ServedModels = dict[str, ServedModel]


def served_models(service: Service, url: str | None) -> ServedModels:
    """What the service at `url` offers the caller."""
    listed, place = service.request("GET", "/v1/models")["data"], {"service": service_id(url)}
    try:
        return {each["id"]: msgspec.convert(each | place, ServedModel) for each in listed}
    except msgspec.ValidationError:
        raise FatalError("the service at --url is not this release of Fairlane") from None


def model_for(served: ServedModels, url: str, names: Iterable[str | None]) -> ServedModel | None:
    """The model that a batch runs on: the first that its rows name, or else the route's own."""
    named = (served[name] for name in names if name in served)
    tasks = _TASKS.get(url, ("generate",))
    able = (each for task in tasks for each in served.values() if each.task == task)
    return next(named, None) or next(able, None)


def service_id(url: str | None) -> str:
    """A hash of --url, which may hold a password. None is a service of the run's own."""
    return hashlib.sha256((url or "").rstrip("/").removesuffix("/v1").encode()).hexdigest()


def generates(url: str) -> bool:
    return url not in _TASKS
