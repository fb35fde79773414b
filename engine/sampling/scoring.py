"""Log probabilities of a step's tokens, from the logits before any penalty or temperature."""

import torch
from torch import Tensor

from ...schemas.inference.scores import FLOOR
from ..interface import Scored, SequenceId
from ..models.runner import Logits
from ..scheduler.sequence import Chunk
from ..transfer import upload

# A prompt is scored this many rows at a time, since a whole step's logits would take gigabytes.
_ROWS = 64


class StepScores:
    """Scores the prompts in a step, and keeps what it needs to score the tokens that are picked."""

    def __init__(self, logits: Logits, chunks: list[Chunk]) -> None:
        self._labels: list[tuple[SequenceId, bool]] = []
        self._rows: list[Tensor] = []
        self._waiting: list[tuple[int, Chunk, Tensor]] = []
        # For each chunk that has drafts, the logits that follow each one.
        self.after_drafts: dict[Chunk, Tensor] = {}
        sampling = [chunk for chunk in chunks if chunk.samples]
        sampled: list[int] = []
        drafted: list[int] = []
        row = 0
        for chunk in chunks:
            if chunk.scored_positions:
                self._score_prompt(logits, row, chunk)
                row += len(chunk.scored_positions)
            if chunk.samples:
                sampled.append(row)
                drafted += range(row + 1, row + 1 + len(chunk.drafts))
                row += 1 + len(chunk.drafts)
        # They are asked for at once, since computing any rows reads all of the head's weights.
        if len(sampled) == row:
            both = logits[:row]
        else:
            both = logits[upload(sampled + drafted, torch.long, logits.device)]
        self.sampling_logits, row = both[: len(sampled)], len(sampled)
        for index, chunk in enumerate(sampling):
            if chunk.sequence.request.sampling.logprobs is not None:
                self._waiting.append((index, chunk, both[index : index + 1].log_softmax(dim=-1)))
            if chunk.drafts:
                self.after_drafts[chunk] = both[row : row + len(chunk.drafts)]
                row += len(chunk.drafts)

    def _score_prompt(self, logits: Logits, row: int, chunk: Chunk) -> None:
        request, positions = chunk.sequence.request, chunk.scored_positions
        following = request.prompt[positions.start + 1 : positions.stop + 1]
        width, scored = request.sampling.prompt_logprobs or 0, []
        for token_ids in upload(following, torch.long, logits.device).split(_ROWS):
            logprobs = logits[row : row + len(token_ids)].log_softmax(dim=-1)
            scored.append(_rows(logprobs, token_ids, width))
            row += len(token_ids)
        self._rows.append(torch.cat(scored))
        self._labels.append((request.id, True))

    def rows(self, sampled: Tensor) -> list[Tensor]:
        """The prompts' and the sampled tokens' log probabilities, still on the device."""
        for index, chunk, logprobs in self._waiting:
            request = chunk.sequence.request
            width = request.sampling.logprobs or 0
            self._rows.append(_rows(logprobs, sampled[index : index + 1], width))
            self._labels.append((request.id, False))
        self._waiting.clear()
        return self._rows

    def labelled(self, downloaded: list[Tensor]) -> list[Scored]:
        pairs = zip(self._labels, downloaded, strict=True)
        return [Scored(*label, rows.numpy().tobytes()) for label, rows in pairs]


def _rows(logprobs: Tensor, token_ids: Tensor, width: int) -> Tensor:
    """Tokens' log probabilities, in the layout of schemas/inference/scores.py."""
    logprobs.nan_to_num_(nan=FLOOR).clamp_(min=FLOOR)
    own = logprobs.gather(1, token_ids.unsqueeze(1))
    rank = (logprobs > own).sum(dim=-1, keepdim=True) + 1
    top = logprobs.topk(width, dim=-1)
    words = (own.view(torch.int32), rank.int(), top.indices.int(), top.values.view(torch.int32))
    return torch.cat(words, dim=1)
