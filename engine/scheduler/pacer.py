"""Sizes steps: short ones for a chat's next token, and full ones that must fit in memory."""

# How much longer than on an idle engine a chat's step may take, so that other work can ride along.
_SLACK = 1.55

# After running out of memory, steps grow again by an eighth for each run of this many good ones.
_REGROW_AFTER_STEPS = 1000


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
        """Learn from a step in which every chat was decoding."""
        if tokens == 1:
            self._solo_step_s += 0.1 * (min(seconds, 2 * self._solo_step_s) - self._solo_step_s)
        if tokens != self.tokens:
            return
        # Bounded, so that one step disturbed by another process moves the size only a little.
        error = max(-0.3, min(0.3, _SLACK * self._solo_step_s / seconds - 1))
        self._tokens = max(1.0, self._tokens * (1 + 0.3 * error))


class StepLimit:
    """The most tokens in a step, which is halved when the device runs out of memory."""

    def __init__(self, most: int) -> None:
        self.tokens = self._most = most
        self._good_steps = 0

    def note_success(self) -> None:
        self._good_steps += 1
        if not self._good_steps % _REGROW_AFTER_STEPS:
            self.tokens = min(self.tokens + 1 + self.tokens // 8, self._most)

    def note_out_of_memory(self, tokens: int) -> int:
        """Halves the limit and returns it. It is 0 if a step of one token did not fit."""
        self.tokens, self._good_steps = tokens // 2, 0
        return self.tokens
