"""Sizes the steps that carry a chat's next token."""

# How much longer than on an idle engine a chat's step may take, so that other work can ride along.
_SLACK = 1.55


class Pacer:
    """Finds, by trial, how many tokens fit in a step that is little slower than a one-token step.

    A small step spends its time reading the weights, so a few more tokens are nearly free. How many
    depends on the hardware and on the lengths of the contexts, which is why it is measured.
    """

    def __init__(self, solo_step_s: float) -> None:
        self._solo_step_s = solo_step_s
        self._tokens = 8.0

    @property
    def tokens(self) -> int:
        return int(self._tokens)

    def observe(self, tokens: int, seconds: float) -> None:
        """Learn from a step in which every urgent sequence was decoding."""
        if tokens == 1:
            self._solo_step_s += 0.1 * (min(seconds, 2 * self._solo_step_s) - self._solo_step_s)
        if tokens != self.tokens:
            return
        # Bounded, so that one step disturbed by another process moves the size only a little.
        error = max(-0.3, min(0.3, _SLACK * self._solo_step_s / seconds - 1))
        self._tokens = max(1.0, self._tokens * (1 + 0.3 * error))
