"""Megatron's arguments for positions: learned or rotary, and how the frequencies are scaled."""

from typing import Any

from pipesim.frameworks.architecture import Architecture, amplitude
from pipesim.frameworks.flags import Flag, Keys, constant, count, only, switch
from pipesim.frameworks.megatron.patterns import marked, pattern
from pipesim.frameworks.settings import JobSettings
from pipesim.ops.rotary import yarn_amplitude

# pretrain_gpt.py takes --rope-scaling-factor, but never passes it on to the model.
_LLAMA3_SCALING = {"kind": "llama3", "factor": 8}
_LATENT_YARN_POSITIONS = 4096
_POSITIONS = {
    "learned_absolute": "learned",
    "absolute": "learned",
    **dict.fromkeys(("rope", "rotary", "mrope"), "rope"),
    "yarn": "yarn",
    **dict.fromkeys(("none", "alibi", "relative"), "none"),
}


def kind_of_positions(settings: JobSettings) -> str:
    name = "position-embedding-type"
    if settings.get("multi-latent-attention"):  # which rotates by itself
        return "rope"
    # The word `none` reads as no value.
    return str(settings.meaning(name, _POSITIONS, "none" if name in settings else "absolute"))


def head_width(settings: JobSettings) -> int:
    if settings.get("multi-latent-attention"):
        return settings.count("qk-head-dim", 128) + settings.count("qk-pos-emb-head-dim", 64)
    usual = settings.count("hidden-size") // settings.count("num-attention-heads")
    return settings.count("kv-channels", usual or 1)


def _scales(arch: Architecture, kind: str) -> bool:
    return bool(arch.get("rope_scaling.kind") == kind)


def _write_kind(arch: Architecture) -> str:
    if not arch.family.rotary:
        return "learned_absolute"
    if arch.sizes.rope_width == 0:
        return "none"
    return "yarn" if _scales(arch, "yarn") and not arch.attention.latent else "rope"


def _write_share(arch: Architecture) -> float | None:
    width, whole = arch.sizes.rope_width, arch.sizes.head_width
    if not width or width == whole or arch.attention.latent:
        return None
    share = width / whole
    return share if int(whole * share) == width else (width + 0.5) / whole  # it rounds down


def _read_share(found: Any, settings: JobSettings) -> Keys:
    if kind_of_positions(settings) == "none":
        return {"rope_width": 0}
    share = settings.number("rotary-percent", 1)
    return {"rope_width": int(head_width(settings) * share)} if share < 1 else {}


def _read_linear(factor: Any, settings: JobSettings) -> Keys:
    if factor is None:
        return {}
    factor = settings.count("rotary-seq-len-interpolation-factor")
    return {"rope_scaling": {"kind": "linear", "factor": factor}}


def _write_mscale(arch: Architecture) -> float | None:
    assert arch.sizes.rope_scaling
    return arch.mscale(amplitude(arch.sizes.rope_scaling) * arch.score_amplitude)


def _read_yarn(found: Any, settings: JobSettings) -> Keys:
    factor = settings.number("rotary-scaling-factor", 1)
    of_scores = yarn_amplitude(factor, settings.number("mscale-all-dim", 0))
    scaling: dict[str, Any] = {"kind": "yarn", "factor": factor}
    keys: dict[str, Any] = {"rope_scaling": scaling}
    if settings.get("multi-latent-attention"):
        scaling["original_positions"] = _LATENT_YARN_POSITIONS
        keys["attention_scale"] = of_scores**2 * head_width(settings) ** -0.5
        if factor <= 1 or settings.get("rope-type") == "rope":
            del keys["rope_scaling"]
    elif kind_of_positions(settings) == "yarn":
        original = settings.count("yarn-original-max-position-embeddings", 4096)
        scaling["original_positions"] = original
        for name in ("beta_fast", "beta_slow"):
            if (flag := f"yarn-{name.replace('_', '-')}") in settings:
                scaling[name] = settings.number(flag)
        if settings.get("no-yarn-correction-range-round-to-int"):
            scaling["truncate"] = False
    else:
        return {}
    own = yarn_amplitude(factor, settings.number("mscale", 1)) / of_scores
    if own != yarn_amplitude(factor):
        scaling["attention_factor"] = own
    return keys


def _yarn(name: str, key: str) -> Flag[Architecture]:
    def write(arch: Architecture) -> Any:
        return arch.get(f"rope_scaling.{key}") if _write_kind(arch) == "yarn" else None

    return Flag(name, write)


def _write_unrotated(arch: Architecture) -> str | None:
    marks = [each.attention.rope is None for each in arch.blocks]
    return (
        pattern(marks) if arch.family.rotary and arch.sizes.rope_width != 0 and any(marks) else None
    )


def _read_unrotated(found: Any, settings: JobSettings) -> Keys:
    if found is None:
        return {}
    blocks = marked(settings, "no-rope-freq", lambda index, period: (index + 1) % period == 0)
    return {"no_rope_layers": blocks}


POSITIONS: list[Flag[Architecture]] = [
    count("max-position-embeddings", "positions", write=lambda s: max(s.sizes.positions, s.seq)),
    Flag("position-embedding-type", _write_kind),
    constant(
        "rotary-base",
        "rope_theta",
        absent=10_000,
        write=lambda s: s.sizes.rope_theta and int(s.sizes.rope_theta),
    ),
    Flag("rotary-percent", _write_share, _read_share),
    switch(
        "rotary-interleaved",
        {"rope_interleaved": True},
        when=lambda s: s.sizes.rope_interleaved and not s.attention.latent,
    ),
    Flag("no-rope-freq", _write_unrotated, _read_unrotated),
    switch(
        "use-rope-scaling",
        {"rope_scaling": _LLAMA3_SCALING},
        when=lambda s: _scales(s, "llama3") and not s.attention.latent,
    ),
    Flag(
        "rope-scaling-factor",
        lambda s: s.get("rope_scaling.factor") if _scales(s, "llama3") else None,
    ),
    Flag(
        "rotary-seq-len-interpolation-factor",
        lambda s: (
            int(s.get("rope_scaling.factor"))
            if _scales(s, "linear") and not s.attention.latent
            else None
        ),
        _read_linear,
    ),
    Flag(
        "rotary-scaling-factor",
        lambda s: s.get("rope_scaling.factor") if _scales(s, "yarn") else None,
        _read_yarn,
    ),
    *only(
        lambda s: _scales(s, "yarn"),
        "rotary-scaling-factor",
        Flag("mscale", _write_mscale),
        Flag("mscale-all-dim", lambda s: s.mscale(s.score_amplitude)),
        _yarn("yarn-original-max-position-embeddings", "original_positions"),
        _yarn("yarn-beta-fast", "beta_fast"),
        _yarn("yarn-beta-slow", "beta_slow"),
        switch(
            "no-yarn-correction-range-round-to-int",
            {},
            when=lambda s: not s.get("rope_scaling.truncate") and not s.attention.latent,
        ),
    ),
    *only(
        lambda s: s.attention.latent,
        "multi-latent-attention",
        Flag("rope-type", lambda s: "yarn" if _scales(s, "yarn") else "rope"),
        # The fused kernel of latent attention is YaRN's.
        switch("no-rope-fusion", {}, when=lambda s: not _scales(s, "yarn")),
    ),
]
