"""The token budget. A request is charged its prompt and its whole output allowance before it is sent."""


class Budget:
    def __init__(self, max_tokens: int | None) -> None:
        self._left = max_tokens
        self.exhausted = False

    def spend(self, tokens: int) -> bool:
        if self._left is not None:
            self.exhausted |= tokens > self._left
            self._left -= tokens
        return not self.exhausted
