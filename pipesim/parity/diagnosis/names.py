"""What a weight's name says of its role, by the conventions of the common frameworks."""

import re

_BLOCK = re.compile(r"(?:.*?\.)??\d+(?=\.)")
_EXPERT = re.compile(r"(?<!shared_)expert", re.IGNORECASE)
_ROUTER = re.compile(r"router|(^|\.)(gate|gating|wg|w_gate)(\.weight)?$", re.IGNORECASE)
_EMBEDDING = re.compile(r"emb|wte|tok|table", re.IGNORECASE)


def block_of(name: str) -> str:
    """h.3 for h.3.mlp.0.weight. A name with no number gives its module."""
    return match[0] if (match := _BLOCK.match(name)) else name.rpartition(".")[0]


def is_in_a_block(name: str) -> bool:
    return bool(re.search(r"\.\d+\.", name))


def pattern_of(name: str) -> str:
    """The same for a weight and its counterparts in other blocks and experts."""
    return re.sub(r"\d+(?=\.)", "#", name)


def numbers_in(name: str) -> tuple[int, ...]:
    """Those that `pattern_of` leaves out."""
    return tuple(map(int, re.findall(r"\d+(?=\.)", name)))


def is_expert(name: str) -> bool:
    """A routed expert's. A shared expert sees every token, as a dense layer does."""
    return bool(_EXPERT.search(name)) and "router" not in name


def is_router(name: str) -> bool:
    return bool(_ROUTER.search(name)) and not is_expert(name)


def is_embedding(name: str) -> bool:
    return bool(_EMBEDDING.search(name))


def listed(names: list[str], most: int = 3) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
