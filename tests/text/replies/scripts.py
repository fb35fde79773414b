"""A model with any template, whose output is written in advance."""

import dataclasses
import json
import re
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from fairlane.core.folds.fold import fold
from fairlane.protocols.chat.output import ChatFormat
from fairlane.protocols.chat.request import ChatRequest
from fairlane.protocols.choices import ChunkStream
from fairlane.protocols.output import Source
from fairlane.protocols.rendering import Renderer
from fairlane.protocols.settings import RenderFlags
from fairlane.schemas import wire
from fairlane.schemas.validation import validate
from fairlane.text.constraints.grammar_compiler import Compiler
from fairlane.text.detokenizer import TextStream
from fairlane.text.model import load_model
from fairlane.text.prompts.template import ChatTemplate

from ...builders import queued, render

END = "<EOS>"
HI = [{"role": "user", "content": "Hi"}]
# As in the real tokenizers: the first are special tokens, and the others only added ones.
SPECIAL = re.compile(
    r'<\|[\w:"]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|\uff5cDSML\uff5c|\]<\]minimax\[>\['
    r"|\[(?:TOOL_CALLS|ARGS|CALL_ID|/?THINK)\]"
)
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_value>"]


class Vocabulary:
    """Single bytes, and the markers in `sources`."""

    def __init__(self, folder, sources=()):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({each: n for n, each in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens([END, *sorted(set(SPECIAL.findall(" ".join(sources))))])
        tokenizer.add_tokens(ADDED if sources else [])
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "config.json").write_text('{"max_position_embeddings": 100000}')
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
        self.model = load_model(folder, "scripted")
        self.compiler = Compiler(tokenizer.to_str(), self.model.vocab_size)

    def speaker(self, source, **flags):
        model = dataclasses.replace(self.model, template=template_of(source))
        return Speaker(Renderer(model, 100_000, RenderFlags(**flags)), self.compiler)


@cache
def template_of(source):
    return ChatTemplate(source, {"bos_token": "", "eos_token": END})


@dataclasses.dataclass
class Speaker:
    renderer: Renderer
    compiler: Compiler

    @property
    def model(self):
        return self.renderer.model

    def rendered(self, **body):
        return render(self.renderer, validate(ChatRequest, {"messages": HI} | body))

    def prompt(self, **body):
        return self.model.tokenizer.decode(self.rendered(**body).prompts[0], False)

    def admits(self, *outputs, **body):
        matcher, admitted = self.compiler.compile(self.rendered(**body).sampling.grammar), []
        for output in outputs:
            copy, token_ids = matcher.deep_copy(), self.model.tokenizer.encode(output).ids
            admitted.append(copy.consume_tokens(token_ids) and copy.is_accepting())
        return admitted if outputs[1:] else admitted[0]

    def source(self, output, size, ending="stop", **body):
        """A job that has completed with this output, published `size` tokens at a time."""
        rendered = self.rendered(**body)
        ticket = wire.Ticket(1, "job", rendered.prompts, rendered.sampling, 1, rendered.options)
        job = fold(queued(max_tokens=100_000), wire.Started("job", 1, "w"), 0)
        text = TextStream(self.model.tokenizer, [], rendered.sampling)
        token_ids = self.model.tokenizer.encode(output + END * (ending == "stop")).ids
        at = 0
        while not text.finish_reason:
            some, piece = [], ""
            while len(some) < size and not text.finish_reason:
                some.append(token_ids[at + len(some)])
                piece += text.push(some[-1], ending if at + len(some) == len(token_ids) else None)
            ends = (text.finish_reason, text.stop_reason)
            job = fold(job, wire.Output("job", 1, "w", 0, at, some, piece, *ends), 0)
            at += len(some)
        job = fold(job, wire.Completed("job", 1, "w", [at]), 0)
        return Source(job, self.model, ticket)

    def whole(self, output, **body):
        return ChatFormat(self.source(output, 7, **body), streamed=False).whole()

    def reply(self, output, **body):
        """The thought, the answer and the calls. A stream of single tokens must give the same."""
        message = self.whole(output, **body)["choices"][0]["message"]
        calls = [list(each["function"].values()) for each in message.get("tool_calls", ())]
        whole = (message.get("reasoning", ""), message["content"] or "", calls)
        assert _streamed(self.source(output, 1, **body)) == whole
        return *whole[:2], [(name, json.loads(arguments)) for name, arguments in calls]


def _streamed(source):
    stream, thought, text, calls = ChunkStream(ChatFormat(source, streamed=True), None), "", "", []
    for index, entry in enumerate(source.job.journal):
        for frame in filter(None, stream.frames(index, entry).text.split(b"\n\n")):
            delta = json.loads(frame.removeprefix(b"data: "))["choices"][0]["delta"]
            thought, text = thought + delta.get("reasoning", ""), text + delta.get("content", "")
            for call in delta.get("tool_calls", ()):
                if "name" in call["function"]:
                    calls.append([call["function"]["name"], ""])
                calls[call["index"]][1] += call["function"]["arguments"]
    return thought, text, calls


def tool(name, strict=False, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    function = {"name": name, "description": "Does it.", "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}
