"""A config's rotary settings. transformers 5 has them in one mapping, and version 4 in several."""

from pipesim.model.families.config import Config, number, unsupported
from pipesim.ops.rotary import yarn_amplitude

_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "dynamic")
_ORIGINAL = "original_max_position_embeddings"


def rope_parameters(config: Config, theta: float = 10_000.0) -> Config:
    """As transformers 5 keeps them. `theta` is the family's default."""
    option = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(option) or {}
    if not isinstance(rope, dict) or any(isinstance(each, dict) for each in rope.values()):
        raise unsupported(option, rope, "one mapping for all layers")
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in _KINDS:
        raise unsupported(f"{option}.rope_type", kind, ", ".join(_KINDS))
    beside = {
        "rope_theta": config.get("rope_theta", theta),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        _ORIGINAL: config["max_position_embeddings"],
    }
    over = {_ORIGINAL: config[_ORIGINAL]} if config.get(_ORIGINAL) else {}
    return beside | rope | over | {"rope_type": kind}


def rope_sizes(config: Config, theta: float = 10_000.0) -> Config:
    """For a family that rotates the whole head, whatever `partial_rotary_factor` says."""
    rope = rope_parameters(config, theta)
    if rope["rope_type"] != "default" and rope["partial_rotary_factor"] not in (None, 1):
        raise unsupported("partial_rotary_factor", rope["partial_rotary_factor"], "1")
    return _sizes(rope, config)


def partial_rope_sizes(config: Config, default_share: float) -> Config:
    rope = rope_parameters(config)
    head_width = number(config, "head_dim", config["hidden_size"] // config["num_attention_heads"])
    share = number(rope, "partial_rotary_factor", default_share)
    return _sizes(rope, config) | {"rope_width": int(head_width * share)}


def _sizes(rope: Config, config: Config) -> Config:
    if rope["rope_theta"] is None:
        raise unsupported("rope_theta", None, "a number")
    sizes, kind = {"rope_theta": rope["rope_theta"]}, rope["rope_type"]
    if kind == "default":
        return sizes
    scaling = {"kind": kind, "factor": rope.get("factor")}
    longest = config["max_position_embeddings"]
    if kind != "linear":
        scaling["original_positions"] = longest if kind == "dynamic" else rope[_ORIGINAL]
    if kind in ("yarn", "longrope"):
        scaling["factor"] = number(rope, "factor", longest / (number(rope, _ORIGINAL, 0) or 1))
        scaling["attention_factor"] = rope.get("attention_factor")
    if kind == "llama3":
        scaling["low_frequency_factor"] = rope.get("low_freq_factor")
        scaling["high_frequency_factor"] = rope.get("high_freq_factor")
    elif kind == "longrope":
        scaling["short_factors"] = rope.get("short_factor")
        scaling["long_factors"] = rope.get("long_factor")
    elif kind == "yarn":
        scaling |= {name: rope[name] for name in ("beta_fast", "beta_slow") if rope.get(name)}
        scaling["truncate"] = bool(rope.get("truncate", True))
        mscales = [number(rope, name, 0) for name in ("mscale", "mscale_all_dim")]
        if scaling["attention_factor"] is None and all(mscales):
            own, of_all = (yarn_amplitude(scaling["factor"], each) for each in mscales)
            scaling["attention_factor"] = own / of_all
    return sizes | {"rope_scaling": scaling}
