"""What `/v1/models` says of the model behind a name."""

from dataclasses import replace
from types import SimpleNamespace

from msgspec import structs

from fairlane.api.jobs.catalog import Catalog
from fairlane.protocols.settings import RenderFlags
from fairlane.text.model import load_model


def catalog_with(*fingerprints, **flags):
    workers = dict(
        enumerate(SimpleNamespace(fingerprint=each, precision="p") for each in fingerprints)
    )
    return Catalog([], SimpleNamespace(workers=lambda _: workers), None, RenderFlags(**flags))


def test_a_gateway_without_weights_names_those_of_the_workers_that_can_answer(tiny_model_files):
    whole = tiny_model_files.fingerprint
    model = replace(tiny_model_files, fingerprint=structs.replace(whole, weights=None))
    tuned, other = structs.replace(whole, weights="z"), structs.replace(whole, config="z")
    parts = {name: each for name, each in structs.asdict(whole).items() if name != "loras"}
    parts["defaults"] = catalog_with().fingerprint(model)["defaults"]
    assert catalog_with(other).fingerprint(model) == parts | {"weights": None, "precision": None}
    assert catalog_with(whole, whole).fingerprint(model) == parts | {"precision": "p"}
    assert catalog_with(tuned, whole).fingerprint(model)["weights"] == f"{whole.weights}+z"


def test_a_model_thinks_if_its_template_has_thoughts(tiny, tiny_model_files):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}{# <think></think> #}"
    thinker = load_model(tiny, "thinker", chat_template=template)
    assert [catalog_with().thinks(each) for each in (tiny_model_files, thinker)] == [False, True]
    assert catalog_with(relays_chat=True).thinks(thinker) is None
