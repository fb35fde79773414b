"""Images in the built-in engine, on a small random SmolVLM with the real one's processor."""

import base64
import io
import json
import random
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps

from devkit.tiny import run, tiny_model
from fairlane.engine.interface import EngineSettings
from fairlane.engine.models.loader import load_engine
from fairlane.protocols.chat.request import ChatRequest
from fairlane.protocols.rendering import Renderer
from fairlane.protocols.settings import RenderFlags
from fairlane.schemas.errors import Refusal
from fairlane.schemas.validation import validate
from fairlane.text.checkpoints.hub import locate
from fairlane.text.model import load_model
from fairlane.text.prompts.images import read_vision

from ..builders import render, request
from ..deployment import Deployment, eventually

pytestmark = pytest.mark.slow
REAL = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_RULE = {"role": "system", "content": "An <image> tag"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, real = tmp_path_factory.mktemp("vlm"), locate(REAL, weights=False)
    config = json.loads((real / "config.json").read_text())
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    tiny_model(
        "idefics3",
        text_config={"model_type": "llama", "vocab_size": config["text_config"]["vocab_size"]},
        vision_config=tower | {"num_attention_heads": 2, "image_size": 32, "patch_size": 8},
        image_token_id=config["image_token_id"],
        scale_factor=2,
    ).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.json"):
        shutil.copy(real / name, folder)
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    for name, more in {"preprocessor": sizes, "processor": {"image_seq_len": 4}}.items():
        settings = json.loads((real / f"{name}_config.json").read_text()) | more
        (folder / f"{name}_config.json").write_text(json.dumps(settings))
    return folder


def picture(seed, size=(50, 30), kind="PNG", mode="RGB", **options):
    pixels = np.random.default_rng(seed).integers(0, 256, (*size[::-1], 4), np.uint8)
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def url_of(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def messages(*parts):
    def part(each):
        if isinstance(each, str) and "://" not in each:
            return {"type": "text", "text": each}
        url = each if isinstance(each, str) else url_of(each)
        return {"type": "image_url", "image_url": {"url": url}}

    return [{"role": "user", "content": list(map(part, parts))}]


def rendered(folder, *parts, hosts=(), **fields):
    renderer = Renderer(load_model(folder, "vlm"), 512, RenderFlags(allowed_media_domains=hosts))
    return render(renderer, validate(ChatRequest, {"messages": messages(*parts), **fields}))


def job(folder, name, *parts, **options):
    ticket = rendered(folder, *parts)
    return replace(request(name, ticket.prompts[0], 8, **options), images=ticket.images)


def engine_of(folder, **changes):
    settings = EngineSettings(str(folder), "cpu", kv_cache_memory_bytes=2**20, threads=1)
    return load_engine(replace(settings, vision=read_vision(folder), **changes))


@pytest.mark.parametrize("kernels", [True, False])
def test_prompts_and_answers_are_transformers_own(folder, kernels):
    (turned := Image.Exif())[0x0112] = 6
    conversations = [
        (picture(0), "What is this?"),
        (picture(1), "What is this?"),
        ("Compare", picture(2, (9, 200), mode="RGBA"), "with", picture(3, kind="GIF", mode="P")),
        (picture(4, (90, 20), "JPEG", exif=turned), picture(5, (1, 1), "WEBP")),
    ]
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    engine = engine_of(folder, max_num_batched_tokens=13, cpu_kernels=kernels)
    jobs = [job(folder, n, *each) for n, each in enumerate(conversations)]
    outputs = run(engine, jobs, stagger=40)
    for parts, ours, tokens in zip(conversations, jobs, outputs, strict=True):
        content = [
            {"type": "text", "text": e} if isinstance(e, str) else {"type": "image"} for e in parts
        ]
        text = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        files = [io.BytesIO(each) for each in parts if isinstance(each, bytes)]
        images = [ImageOps.exif_transpose(Image.open(each)) for each in files]
        inputs = processor(text=text, images=[images], return_tensors="pt")
        assert inputs["input_ids"][0].tolist() == ours.prompt
        with torch.inference_mode():
            expected = model.generate(
                **inputs, do_sample=False, max_new_tokens=8, eos_token_id=None
            )
        assert expected[0, -8:].tolist() == tokens
    assert (jobs[0].prompt, outputs[0] != outputs[1]) == (jobs[1].prompt, True)


def test_the_tiles_are_counted_as_the_real_processor_cuts_them():
    real, rng = locate(REAL, weights=False), random.Random(0)
    vision = read_vision(real)
    processor = transformers.Idefics3ImageProcessorPil.from_pretrained(real)
    for _ in range(3000):
        width, height = (rng.choice((rng.randrange(1, 6000), 512, 1024, 2048)) for _ in range(2))
        assert (
            vision.grid(width, height)
            == processor.get_number_of_image_patches(height, width, {})[1:]
        )


def test_a_cached_image_is_not_encoded_again_and_other_jobs_go_on_meanwhile(folder):
    engine = engine_of(folder)
    first = job(folder, "image", picture(0), "Tell me all that you can see in this picture. " * 3)
    engine.scheduler.add(first)
    assert len(run(engine, [request("chat", 3, 400, 0)])[0]) == 400
    expected, engine._images = run(engine, [first]), None
    assert run(engine, [first]) == expected


@pytest.mark.parametrize(
    ("parts", "fields", "code", "words"),
    [
        ([b"not an image"], {}, "invalid_image", "content[0].image_url` is not a JPEG"),
        ([picture(0, kind="TIFF")], {}, "invalid_image", "is not a JPEG"),
        (["http://127.0.0.1/a.png"], {}, "invalid_request", "--allowed-media-domains"),
        (["file:///a.png"], {}, "invalid_request", "must be a data URL"),
        ([picture(0)] * 17, {}, "invalid_request", "limit of 16 images"),
        (
            [],
            {"messages": [IMAGE_RULE, *messages(picture(0))]},
            "invalid_request",
            "not hold <image>",
        ),
        ([picture(0)], {"truncate_prompt_tokens": 20}, "invalid_request", "cannot be truncated"),
    ],
    ids=range(7),
)
def test_a_bad_image_is_refused_by_name(folder, parts, fields, code, words):
    with pytest.raises(Refusal) as caught:
        rendered(folder, *parts, **fields)
    assert (caught.value.code, words in caught.value.message) == (code, True), caught.value.message


def test_a_placeholder_that_is_typed_is_text(folder):
    vision, tokenizer = read_vision(folder), load_model(folder, "vlm").tokenizer
    typed = "Is <image> or <fake_token_around_image> a tag?"
    for images in ((), (picture(0),)):
        plain, ours = rendered(folder, *images, "Is it?"), rendered(folder, *images, typed)
        assert ours.images == plain.images
        assert ours.prompts[0].count(vision.token_id) == plain.prompts[0].count(vision.token_id)
        assert typed in tokenizer.decode(ours.prompts[0], skip_special_tokens=True)


def test_images_in_results_are_shown_in_the_order_of_the_calls(folder):
    calls = [{"id": each, "function": {"name": "look", "arguments": "{}"}} for each in "ab"]
    results = [
        messages(picture(n))[0] | {"role": "tool", "tool_call_id": name}
        for n, name in enumerate("ba")
    ]
    history = [*messages("Look."), {"role": "assistant", "tool_calls": calls}, *results]
    assert [each.data for each in rendered(folder, messages=history).images] == [
        picture(1),
        picture(0),
    ]


def test_too_many_pixels_are_refused_from_the_header_alone(folder):
    Image.new("1", (8000, 7000)).save(file := io.BytesIO(), "PNG")
    with pytest.raises(Refusal, match="limit of 50000000 pixels"):
        rendered(folder, file.getvalue()[:200])


def test_an_image_is_fetched_only_from_a_named_host_and_never_by_redirect(folder, tmp_path):
    (tmp_path / "a.png").write_bytes(picture(0))
    (tmp_path / "moved").mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        base, hosts = f"http://127.0.0.1:{server.server_port}", ("127.0.0.1",)
        assert rendered(folder, f"{base}/a.png", hosts=hosts).images[0].data == picture(0)
        with pytest.raises(Refusal, match="status 301"):
            rendered(folder, f"{base}/moved", hosts=hosts)
        with pytest.raises(Refusal, match="allowed-media-domains"):
            rendered(
                folder, f"{base}/a.png".replace("127.0.0.1", "127.0.0.1@localhost"), hosts=hosts
            )
        server.shutdown()


def test_every_route_gives_the_same_answer(folder, tmp_path, real_engine):
    data, question = picture(0), "What is this?"
    chat = {"messages": messages(data, question), "max_tokens": 6, "temperature": 0}
    with Deployment(tmp_path, folder, program=real_engine) as deployment:
        api = deployment.api(role="serve")
        reply = api.post("/v1/chat/completions", json=chat).json()
        text, tokens = reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]
        assert tokens == len(rendered(folder, data, question).prompts[0])

        parts = [
            {"type": "input_image", "image_url": url_of(data)},
            {"type": "input_text", "text": question},
        ]
        response = api.openai.responses.create(
            input=[{"role": "user", "content": parts}], max_output_tokens=6, temperature=0
        )
        assert (response.output_text, response.usage.input_tokens_details.cached_tokens > 0) == (
            text,
            True,
        )

        source = {"type": "base64", "media_type": "image/png", "data": url_of(data).split(",")[1]}
        blocks = [{"type": "image", "source": source}, {"type": "text", "text": question}]
        body = chat | {"messages": [{"role": "user", "content": blocks}]}
        assert api.post("/v1/messages", json=body).json()["content"][0]["text"] == text
        assert api.post("/v1/messages/count_tokens", json=body).json()["input_tokens"] == tokens

        body = api.post("/v1/chat/completions/render", json=chat).json() | {"output_mode": "text"}
        assert api.post("/inference/v1/generate", json=body).json()["choices"][0]["text"] == text

        cut = chat | {"messages": messages(picture(1, kind="JPEG")[:-400], question)}
        rows = [
            {"custom_id": str(n), "url": "/v1/chat/completions", "body": b}
            for n, b in enumerate((chat, cut))
        ]
        file = api.openai.files.create(
            file="\n".join(map(json.dumps, rows)).encode(), purpose="batch"
        )
        made = api.openai.batches.create(
            input_file_id=file.id, endpoint=rows[0]["url"], completion_window="24h"
        )
        eventually(lambda: api.openai.batches.retrieve(made.id).completed_at)
        output, errors = (api.get(f"/v1/batches/{made.id}/{each}") for each in ("output", "errors"))
        assert output.json()["response"]["body"]["choices"][0]["message"]["content"] == text
        assert "invalid_image" in errors.text
