"""How many offline requests an upstream can run beside chats, and keep the chats' pace. Pure."""

# How much longer a chat's token may take than with no offline work beside it.
_SLACK = 2.0
# Each mean follows about this many tokens, and is not used before it has the second number.
_MEMORY, _ENOUGH = 64, 6
# Until it is known what offline work costs.
_FIRST_TRY = 4
# After so many tokens with no offline work beside them, its cost is measured again.
_RETRY_AFTER = 1024


class _Mean:
    """Moving averages of the seconds for a token, and of the requests open meanwhile."""

    def __init__(self) -> None:
        self.count, self.seconds, self.requests = 0, 0.0, 0.0

    def add(self, seconds: float, requests: int) -> None:
        self.count = min(self.count + 1, _MEMORY)
        self.seconds += (seconds - self.seconds) / self.count
        self.requests += (requests - self.requests) / self.count


class ChatPace:
    """Estimates a token's time from the number of open requests.

    It draws a line through two points: what chats have got alone, and beside offline work.
    """

    def __init__(self) -> None:
        self._alone, self._beside = _Mean(), _Mean()
        self._alone_in_a_row = 0

    def observe(self, seconds: float, chats: int, offline: int) -> None:
        (self._beside if offline else self._alone).add(seconds, chats + offline)
        self._alone_in_a_row = 0 if offline else self._alone_in_a_row + 1
        if self._alone_in_a_row == _RETRY_AFTER:
            self._beside = _Mean()

    def most_offline(self, chats: int) -> int:
        alone, beside = self._alone, self._beside
        if alone.count < _ENOUGH:
            return 0
        if beside.count < _ENOUGH or beside.requests <= alone.requests:
            return _FIRST_TRY
        rise = max(beside.seconds - alone.seconds, alone.seconds / 4)
        slope = rise / (beside.requests - alone.requests)
        own = max(alone.seconds + slope * (chats - alone.requests), alone.seconds / 2)
        most = int((_SLACK - 1) * own / slope)
        # If only one fits, batching gains next to nothing, and the chat is better over with sooner.
        return most if most > 1 else 0
