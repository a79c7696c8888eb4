"""The token budget. A request is charged its prompt and its whole output allowance before it is sent."""


class Budget:
    def __init__(self, max_tokens: int | None) -> None:
        self._max_tokens = max_tokens
        self.spent = 0
        self.exhausted = False

    def spend(self, tokens: int) -> bool:
        self.exhausted |= self._max_tokens is not None and self.spent + tokens > self._max_tokens
        self.spent += 0 if self.exhausted else tokens
        return not self.exhausted
