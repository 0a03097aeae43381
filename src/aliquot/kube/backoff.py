"""How long to wait before trying again."""

import random


def backoff(failures: int, longest: float, first: float = 0.1) -> float:
    """Seconds after that many failures in a row. Jittered, so that many nodes do not retry in step."""
    return min(longest, first * 2.0 ** min(failures - 1, 30)) * random.uniform(0.8, 1.2)
