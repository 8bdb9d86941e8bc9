"""How torchtitan deals blocks to stages."""


def blocks_by_stage(
    blocks: int, stages: int, first_less: int = 1, last_less: int = 1
) -> list[int] | None:
    """The embedding and the head weigh so many blocks each, and the earlier stages take the
    remainder: 32 blocks on 4 stages are 8, 9, 8, 7. None where torchtitan refuses."""
    if stages == 1:
        return [blocks]
    share, remainder = divmod(blocks + first_less + last_less, stages)
    if share < max(1, first_less, last_less):
        return None
    counts = [share + (stage < remainder) for stage in range(stages)]
    return [counts[0] - first_less, *counts[1:-1], counts[-1] - last_less]
