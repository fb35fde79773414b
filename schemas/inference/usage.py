"""Token counts that only an upstream server knows. Uses only the standard library."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ServerUsage:
    """An upstream's count of one choice, for which it built the prompt and parsed the output."""

    prompt_tokens: int
    output_tokens: int
    reasoning_tokens: int = 0
    cached_tokens: int = 0
