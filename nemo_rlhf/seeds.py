"""Random streams that depend on what is being drawn, never on a rank or on the order of calls."""

import hashlib


def derive_seed(*identity: int | str) -> int:
    """A 63-bit seed for, say, `(run_seed, "reply", iteration, prompt, n)`."""
    return int.from_bytes(hashlib.blake2b(repr(identity).encode(), digest_size=8).digest()) >> 1
