"""Log probabilities of a step's tokens, from the logits before any penalty or temperature."""

import torch
from torch import Tensor

from ..schemas.scores import FLOOR
from .interface import Scored
from .sequence import Chunk


class StepScores:
    """Scores the prompts in a step, and keeps what it needs to score the tokens that are picked."""

    def __init__(self, logits: Tensor, chunks: list[Chunk]) -> None:
        self._scored: list[Scored] = []
        self._waiting: list[tuple[int, Chunk, Tensor]] = []
        rows: list[int] = []
        row = 0
        for chunk in chunks:
            request, positions = chunk.sequence.request, chunk.scored_positions
            if positions:
                following = request.prompt[positions.start + 1 : positions.stop + 1]
                logprobs = logits[row : row + len(positions)].log_softmax(dim=-1)
                data = _rows(logprobs, following, request.sampling.prompt_logprobs or 0)
                self._scored.append(Scored(request.id, True, data))
                row += len(positions)
            if chunk.samples:
                if request.sampling.logprobs is not None:
                    logprobs = logits[row : row + 1].log_softmax(dim=-1)
                    self._waiting.append((len(rows), chunk, logprobs))
                rows.append(row)
                row += 1
        self.sampling_logits = logits if len(rows) == row else logits[rows]

    def finish(self, sampled: list[int]) -> list[Scored]:
        for index, chunk, logprobs in self._waiting:
            request = chunk.sequence.request
            data = _rows(logprobs, [sampled[index]], request.sampling.logprobs or 0)
            self._scored.append(Scored(request.id, False, data))
        return self._scored


def _rows(logprobs: Tensor, token_ids: list[int], width: int) -> bytes:
    """In the layout of schemas/scores.py."""
    logprobs.nan_to_num_(nan=FLOOR).clamp_(min=FLOOR)
    own = logprobs.gather(1, torch.tensor(token_ids, device=logprobs.device).unsqueeze(1))
    rank = (logprobs > own).sum(dim=-1, keepdim=True) + 1
    top = logprobs.topk(width, dim=-1)
    words = (own.view(torch.int32), rank.int(), top.indices.int(), top.values.view(torch.int32))
    return torch.cat(words, dim=1).cpu().numpy().tobytes()
