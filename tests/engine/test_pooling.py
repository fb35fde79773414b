"""Embedders and cross-encoders, from text to numbers, beside sentence-transformers."""

import json

import numpy as np
import pytest

from fairlane.engine.interface import EngineSettings, PoolingRequest, SequenceId
from fairlane.engine.pooling.loader import load_pooling_engine
from fairlane.protocols.embeddings.embed import EmbeddingRequest
from fairlane.protocols.embeddings.score import ScoreRequest
from fairlane.protocols.rendering import Renderer
from fairlane.protocols.settings import RenderFlags
from fairlane.schemas.errors import FatalError
from fairlane.schemas.flows import Flow, Standing
from fairlane.schemas.lanes import Lane
from fairlane.text.checkpoints.hub import locate
from fairlane.text.model import load_model

from ..builders import render, save_tiny_pooler

pytestmark = pytest.mark.slow

TEXTS = [
    "a",
    "  The Loire is the longest river of France.\n",
    "Zoë paid €5 for 寿司 🙂",
    "Text may hold [SEP], <pad> and </s> too.",
    "Queues keep work in order. " * 9,
    "Far past any limit, this goes on and on. " * 90,
]
CUT = {"truncate_prompt_tokens": -1}


@pytest.fixture(scope="module")
def peer():
    import sentence_transformers

    return sentence_transformers


class Served:
    def __init__(self, folder, **settings):
        model = load_model(folder, "model")
        self.renderer = Renderer(model, model.max_model_len, RenderFlags())
        self.engine = load_pooling_engine(
            EngineSettings(str(folder), pooling=model.pooling, threads=1, **settings)
        )
        self.path = self.engine.scheduler.limits.description

    def rows(self, body):
        ticket = render(self.renderer, body)
        pool, data = ticket.pool, b""
        self.engine.scheduler.add(
            PoolingRequest(
                id=SequenceId("job", 1, 0),
                inputs=ticket.prompts,
                standing=Standing(Flow(Lane.BATCH, "a"), 10),
                arrived_at=0,
                type_ids=pool.type_ids,
                dimensions=pool.dimensions,
                use_activation=pool.use_activation,
                unpooled=pool.unpooled,
            )
        )
        while report := self.engine.step():
            assert not report.failed
            data += b"".join(each.data for each in report.pooled)
        return np.frombuffer(data, "<f4").reshape(len(ticket.prompts), -1)

    def embed(self, **fields):
        return self.rows(EmbeddingRequest(input=TEXTS, **CUT, **fields))

    def score(self):
        return self.rows(ScoreRequest(queries=TEXTS[::-1], documents=TEXTS, **CUT))[:, 0]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def scores_of(peer, folder):
    return peer.CrossEncoder(str(folder)).predict(list(zip(TEXTS[::-1], TEXTS, strict=True)))


@pytest.mark.real_model
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
    ],
)
def test_a_real_embedder_agrees(peer, name):
    served = Served(folder := locate(name, weights=True))
    assert "native" in served.path
    assert_close(served.embed(), peer.SentenceTransformer(str(folder)).encode(TEXTS))


@pytest.mark.real_model
def test_a_real_reranker_agrees(peer):
    folder = locate("cross-encoder/ms-marco-MiniLM-L6-v2", weights=True)
    assert_close(Served(folder).score(), scores_of(peer, folder))


DECODER = {"num_key_value_heads": 1, "head_dim": 32}
SPECIAL = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 102)
FAMILIES = {
    "bert": {},
    "xlm-roberta": {"pad_token_id": 1, "type_vocab_size": 2},
    "distilbert": {"hidden_dim": 96},
    "electra": {"embedding_size": 32},
    "mpnet": {"pad_token_id": 1},
    "modernbert": SPECIAL | {"local_attention": 16},
    "qwen3": DECODER,
    "mistral": DECODER | {"sliding_window": 12},
    "t5": {"d_ff": 96, "d_kv": 32},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_embeds_alike_on_every_path(peer, tmp_path, family):
    modes = ("lasttoken", "mean")
    save_tiny_pooler(tmp_path, family=family, modes=modes, **FAMILIES[family])
    expected = peer.SentenceTransformer(str(tmp_path)).encode(TEXTS)
    fast, plain = Served(tmp_path), Served(tmp_path, cpu_kernels=False)
    assert ("native" in fast.path) is (family not in ("modernbert", "t5"))
    assert_close(fast.embed(), expected)
    assert_close(plain.embed(), expected)


@pytest.mark.parametrize("family", [each for each in FAMILIES if each not in ("mistral", "t5")])
def test_each_family_scores_alike(peer, tmp_path, family):
    save_tiny_pooler(tmp_path, is_scorer=True, family=family, **FAMILIES[family])
    assert_close(Served(tmp_path).score(), scores_of(peer, tmp_path))


def test_every_pooling_mode_a_dense_layer_and_a_prompt_that_is_not_pooled(peer, tmp_path):
    from sentence_transformers.sentence_transformer.modules import Dense

    modes = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    source = save_tiny_pooler(tmp_path / "source", modes=modes, is_matryoshka=True)
    model = peer.SentenceTransformer(str(source))
    model.set_pooling_include_prompt(False)
    model.append(Dense(64 * len(modes), 48))
    model.save(str(tmp_path / "saved"), create_model_card=False)
    served = Served(tmp_path / "saved")
    assert_close(served.embed(), model.encode(TEXTS))
    assert_close(served.embed(prompt_name="query"), model.encode(TEXTS, prompt_name="query"))
    short = model.encode(TEXTS, truncate_dim=16, normalize_embeddings=True)
    assert_close(served.embed(dimensions=16, use_activation=True), short)


def test_int8_stays_near(tiny_embedder):
    exact, rounded = Served(tiny_embedder), Served(tiny_embedder, quantization="int8")
    assert "int8" in rounded.path
    assert (exact.embed() * rounded.embed()).sum(axis=1).min() > 0.999


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "it pools by median"),
        ("1_Pooling/config.json", {"embedding_dimension": 32}, "its files say 32"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "model code of its own"),
        ("modules.json", None, "no modules.json"),
    ],
)
def test_a_checkpoint_that_would_be_misread_is_refused_by_name(tmp_path, name, change, words):
    path = save_tiny_pooler(tmp_path) / name
    if change:
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    else:
        path.unlink()
    with pytest.raises(FatalError, match=words):
        Served(tmp_path)
