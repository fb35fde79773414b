"""The models that this replica serves, and what the live workers allow of each."""

from collections.abc import Iterable
from typing import Any

from ...broker.control import Control
from ...core.roster import Roster
from ...protocols.adapter import Adapter
from ...protocols.rendering import Renderer, context_for
from ...protocols.settings import RenderFlags
from ...schemas.errors import Refusal, invalid
from ...schemas.policy import Tenant
from ...schemas.wire import FINGERPRINT_PARTS
from ...text.model import Model, digest
from ...text.prompts.conversation import model_profile

_KINDS = {
    "generate": "a text generation model",
    "embed": "an embedding model",
    "score": "a reranker",
}


class Catalog:
    def __init__(
        self, models: Iterable[Model], roster: Roster, control: Control, flags: RenderFlags
    ) -> None:
        self.models = {model.name: model for model in models}
        self._served = self.models.copy()
        for model in self.models.values():
            self._served |= model.variants
        self._roster = roster
        self._control = control
        self._flags = flags

    def offered(self, tenant: Tenant | None) -> dict[str, Model]:
        """The models, adapters and aliases that a tenant may use. None has no restriction."""
        targets = {name: name for name in self._served} | self._control.policy.aliases
        allowed = tenant and tenant.models
        return {
            name: self._served[target]
            for name, target in targets.items()
            if target in self._served and (allowed is None or name in allowed or target in allowed)
        }

    def resolve(
        self, name: str | None, tenant: Tenant | None, adapter: Adapter[Any] | None = None
    ) -> Model:
        """The model that a request names, or else the only one that suits its route best."""
        offered = self.offered(tenant)
        served = f"Models served: {', '.join(offered) or 'none for this tenant'}."
        if name is None and not (name := self.default(tenant, adapter)):
            raise invalid("model", f"`model` is required. {served}")
        if (model := offered.get(name)) is None:
            message = f"The model `{name[:200]}` does not exist. {served}"
            raise Refusal(404, "model_not_found", message, param="model")
        if adapter and model.task not in adapter.tasks:
            able = ", ".join(n for n, each in offered.items() if each.task in adapter.tasks)
            advice = f"Use {able}" if able else "No model for that route is served"
            message = f"{name} is {_KINDS[model.task]}, and cannot run {adapter.url}. {advice}."
            raise Refusal(400, "wrong_model_type", message, param="model")
        return model

    def names_of(self, model: str, tenant: Tenant) -> tuple[str, ...]:
        """The names by which a tenant may ask for a model. Raises `Refusal` if there are none."""
        if names := tuple(
            n for n, each in self.offered(tenant).items() if each.served_name == model
        ):
            return names
        message = f"The model `{model}` is no longer offered to this tenant."
        raise Refusal(404, "model_not_found", message, param="model")

    def default(self, tenant: Tenant | None, adapter: Adapter[Any] | None) -> str | None:
        offered = self.offered(tenant).items()
        names = {model.served_name: name for name, model in offered}
        # An adapter is the default only for a tenant that may not use its base.
        for _, model in offered:
            if model.lora and model.name in names:
                names.pop(model.lora, None)
        tasks = adapter.tasks if adapter else ("generate",)
        by_task = ([name for name in names if self._served[name].task == each] for each in tasks)
        best = next(filter(None, by_task), list(names))
        return names[best[0]] if len(best) == 1 else None

    def context(self, model: Model) -> int:
        return context_for(model, self._roster.workers(model.name).values())

    def fingerprint(self, model: Model) -> dict[str, str | None]:
        """What would decide a request's answer, part by part, with None for an unknown part.

        Most parts are digests of files. Workers add what this replica lacks, such as the weights
        and their precision. Where they differ, all are named.
        """
        ours = model.fingerprint.of(model.lora)
        workers = [
            (theirs, each.precision)
            for each in self._roster.workers(model.name).values()
            if not (theirs := each.fingerprint.of(model.lora)).lacks(model.lora)
            and not ours.mismatch(theirs)
        ]
        able = [ours, *(theirs for theirs, _ in workers)]
        found = {part: {getattr(each, part) for each in able} for part in FINGERPRINT_PARTS}
        found["precision"] = {precision for _, precision in workers}
        parsers = (self._flags.reasoning_parser, self._flags.tool_call_parser)
        defaults = (sorted(model.defaults.items()), model.eos_token_ids, parsers)
        found["defaults"] = {digest([repr(defaults).encode()])}
        if model.lora:
            found["adapter"] = {each.loras[0].digest for each in able}
        return {part: "+".join(sorted(each - {"", None})) or None for part, each in found.items()}

    def thinks(self, model: Model) -> bool | None:
        """Whether the model may write a thought before its answer. None if an upstream decides."""
        if self._flags.relays_chat:
            return None
        if model.template is None:
            return False
        parser = self._flags.reasoning_parser
        return model_profile(model, parser, self._flags.tool_call_parser).thoughts is not None

    def renderer(self, model: Model) -> Renderer:
        return Renderer.for_workers(model, self._flags, self._roster.workers(model.name).values())
