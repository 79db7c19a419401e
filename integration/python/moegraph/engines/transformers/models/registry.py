"""The families that run on graphs. One entry holds all that is known of each."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from moegraph.engines.transformers.models import formulas as f
from moegraph.engines.transformers.models import layouts, quirks


class Kept(NamedTuple):
    """A router that has no formula, and whose own code a graph can hold."""

    reason: str


@dataclass(frozen=True)
class Family:
    # By the class that picks the experts. Where versions of transformers or a router's weights call
    # for several formulas, the first that passes the probe is used. An empty list marks a class
    # that is named like a router, but only computes the logits.
    routers: Mapping[str, Sequence[f.Formula] | Kept]
    # The class of its plain attention: one that hands what the cache returns to the attention
    # function, at most through `expand_kv`. Any other module that takes the cache is a mixer.
    attention: str | None = None
    # By class, the experts that `use_experts_implementation` does not describe.
    experts: Mapping[str, layouts.Layout] = field(default_factory=dict)
    # A class that takes the cache only to pass it on.
    container: str | None = None
    # Whether the model makes one mask for all layers, which slides if `config.sliding_window` is
    # set. False if it never slides, or if `config.layer_types` gives each layer its mask.
    slides: bool = False
    # Whether its sparse attention takes the padding mask [batch, length], not a causal one.
    attends_by_padding: bool = False
    # The class of its cache, where the model makes one itself.
    cache_class: str = "DynamicCache"
    # Further keywords for its trunk.
    options: Mapping[str, object] = field(default_factory=dict)
    # Arguments of its mixers that the model derives from the cache or the mask, by their names.
    derive: Callable[..., dict[str, Any]] | None = None
    # Changes the copy of its decoder so that it can be captured.
    adjust: Callable[[nn.Module], None] = lambda _: None
    # Names what keeps one of its modules off the graphs.
    unsupported: Callable[[nn.Module], str | None] = lambda _: None
    # By the decoder's config and a module's path: whether transformers calls that module on other
    # tensors than a step's tokens, so that it cannot run in a break without its parent.
    is_bound: Callable[[Any, str], bool] = lambda config, path: False


def _paths(pattern: str) -> Callable[[Any, str], bool]:
    return lambda config, path: re.search(pattern, path) is not None


# Without this, the trunk cuts the last layers' rows and masks to those that give logits.
_ALL_ROWS = {"logits_to_keep": None}
_QWEN4: dict[str, Any] = {"derive": quirks.qwen4_arguments, "is_bound": _paths(r"rotary_emb$")}

# By the package of the text decoder. Graphs run a model's own code on the tokens of all requests
# as one sequence, so a family is listed only if nothing but attention and mixers looks across them.
FAMILIES = {
    "afmoe": Family({"AfmoeTokenChoiceRouter": [f.afmoe, f.untrained_afmoe]}, "AfmoeAttention"),
    "aria": Family(
        {"AriaTextTopKRouter": [f.renormalized], "AriaExperts": [f.aria]},
        "AriaTextAttention",
        experts={"AriaExperts": layouts.aria},
    ),
    "axk1": Family({"AXK1TopkRouter": [f.deepseek_v3]}, "AXK1Attention"),
    "axk2": Family({"AXK2TopkRouter": [f.deepseek_v3]}),
    "bailing_hybrid": Family(
        {"BailingHybridTopkRouter": [f.deepseek_v3]}, "BailingHybridAttention"
    ),
    "beam": Family({"BeamTopKRouter": [f.deepseek_v3]}, "BeamAttention"),
    "cohere2_moe": Family({"Cohere2MoeTopKRouter": [f.cohere]}, "Cohere2MoeAttention"),
    "dbrx": Family(
        {"DbrxFFN": [f.dbrx], "DbrxRouter": []},
        "DbrxAttention",
        experts={"DbrxExperts": layouts.dbrx},
        container="DbrxNormAttentionNorm",
    ),
    "deepseek_ocr2": Family(
        {"DeepseekOcr2TextTopkRouter": [f.deepseek_v2]}, "DeepseekOcr2TextAttention"
    ),
    "deepseek_v2": Family({"DeepseekV2TopkRouter": [f.deepseek_v2]}, "DeepseekV2Attention"),
    "deepseek_v3": Family({"DeepseekV3TopkRouter": [f.deepseek_v3]}, "DeepseekV3Attention"),
    "deepseek_v32": Family({"DeepseekV32TopkRouter": [f.deepseek_v3]}),
    "deepseek_v4": Family(
        {
            "DeepseekV4TopKRouter": [f.deepseek_v4],
            "DeepseekV4HashRouter": [f.hashed, f.hashed_with_repeats],
        },
        slides=True,
    ),
    "dots1": Family({"Dots1TopkRouter": [f.deepseek_v3]}, "Dots1Attention"),
    "dots3_note": Family({"Dots3NoteTextTopkRouter": [f.deepseek_v3]}),
    "ernie4_5_moe": Family(
        {"Ernie4_5_MoeTopKRouter": [f.ernie, f.untrained_ernie]}, "Ernie4_5_MoeAttention"
    ),
    "ernie4_5_vl_moe": Family(
        {"Ernie4_5_VLMoeMoeTopKRouter": [f.ernie, f.untrained_ernie]},
        "Ernie4_5_VLMoeTextAttention",
        is_bound=_paths(r"_moe$"),
    ),
    "exaone_moe": Family({"ExaoneMoeTopkRouter": [f.deepseek_v3]}, "ExaoneMoeAttention"),
    "flex_olmo": Family({"FlexOlmoTopKRouter": [f.softmax]}, "FlexOlmoAttention"),
    "flint": Family({"FlintTopKRouter": [f.flint]}, "FlintAttention"),
    "gemma4": Family(
        {"Gemma4TextRouter": [f.gemma]}, options=_ALL_ROWS, is_bound=quirks.gemma4_is_bound
    ),
    "glm4_moe": Family({"Glm4MoeTopkRouter": [f.deepseek_v3]}, "Glm4MoeAttention"),
    "glm4_moe_lite": Family({"Glm4MoeLiteTopkRouter": [f.deepseek_v3]}, "Glm4MoeLiteAttention"),
    "glm4v_moe": Family({"Glm4vMoeTextTopkRouter": [f.deepseek_v3]}, "Glm4vMoeTextAttention"),
    "glm5_next": Family({"Glm5NextTextTopkRouter": [f.deepseek_v3]}, attends_by_padding=True),
    "glm_moe_dsa": Family({"GlmMoeDsaTopkRouter": [f.deepseek_v3]}),
    "gpt_oss": Family({"GptOssTopKRouter": [f.renormalized]}, "GptOssAttention"),
    "granitemoe": Family(
        {"GraniteMoeTopKRouter": [f.renormalized, f.ids_first]}, "GraniteMoeAttention"
    ),
    "granitemoe_swa": Family(
        {"GraniteMoeSWATopKRouter": [f.renormalized]}, "GraniteMoeSWAAttention"
    ),
    "granitemoehybrid": Family(
        {"GraniteMoeHybridTopKRouter": [f.renormalized, f.ids_first]}, "GraniteMoeHybridAttention"
    ),
    "granitemoeshared": Family(
        {"GraniteMoeSharedTopKRouter": [f.renormalized, f.ids_first]}, "GraniteMoeSharedAttention"
    ),
    "hunyuan_v1_moe": Family({"HunYuanMoEV1Gate": [f.hunyuan]}, "HunYuanMoEV1Attention"),
    "hy_v3": Family({"HYV3TopKRouter": [f.hy_v3]}, "HYV3Attention"),
    "hy_v4": Family({"HYV4TopkRouter": [f.deepseek_v3]}),
    "hy_v4_vl": Family({"HYV4VLTopkRouter": [f.deepseek_v3]}),
    "inkling": Family({"InklingTopkRouter": [f.inkling]}, is_bound=_paths(r"shared_experts\.")),
    "jamba": Family(
        {"JambaTopKRouter": [f.softmax], "JambaSparseMoeBlock": [f.jamba_block]}, "JambaAttention"
    ),
    "jetmoe": Family({"JetMoeTopKGating": [f.jetmoe]}, experts={"JetMoeMoE": layouts.jetmoe}),
    "kimi_linear": Family({"KimiLinearTopkRouter": [f.deepseek_v3]}, "KimiLinearAttention"),
    "kolibri1": Family(
        {"Kolibri1TopKRouter": Kept("it adds its bias to the logits, not to the scores")},
        "Kolibri1Attention",
    ),
    "laguna": Family({"LagunaTopKRouter": [f.laguna]}, "LagunaAttention"),
    "lara_mini": Family({"LaraMiniTopKRouter": [f.softmax_in_float32]}, "LaraMiniAttention"),
    "lfm2_moe": Family({"Lfm2MoeTopKRouter": [f.lfm2]}, "Lfm2MoeAttention"),
    "llama4": Family(
        {"Llama4Router": Kept("its weights scale the experts' input")},
        is_bound=_paths(r"\.experts\b"),
    ),
    "longcat_flash": Family(
        {"LongcatFlashTopkRouter": [f.longcat, f.longcat_without_logits]},
        "LongcatFlashMLA",
        experts={"LongcatFlashExperts": layouts.longcat},
    ),
    "mellum": Family({"MellumTopKRouter": [f.softmax]}, "MellumAttention"),
    "mimo_v2_flash": Family({"MiMoV2FlashTopkRouter": [f.deepseek_v3]}, "MiMoV2FlashAttention"),
    "minicpm5_moe": Family({"MiniCPM5MoeTopkRouter": [f.deepseek_v3]}, "MiniCPM5MoeAttention"),
    "minimax": Family(
        {"MiniMaxTopKRouter": [f.renormalized]},
        "MiniMaxAttention",
        slides=True,
        cache_class="MiniMaxCache",
    ),
    "minimax_m2": Family({"MiniMaxM2TopKRouter": [f.minimax]}, "MiniMaxM2Attention"),
    "minimax_m3_vl": Family({"MiniMaxM3VLTopKRouter": [f.minimax]}),
    "mistral4": Family({"Mistral4TopkRouter": [f.mistral4]}, "Mistral4Attention"),
    "mistral_large4": Family({"MistralLarge4TextTopkRouter": [f.mistral_large4]}),
    "mixtral": Family({"MixtralTopKRouter": [f.renormalized]}, "MixtralAttention", slides=True),
    "nemotron_h": Family({"NemotronHTopkRouter": [f.deepseek_v3]}, "NemotronHAttention"),
    "olmoe": Family({"OlmoeTopKRouter": [f.softmax]}, "OlmoeAttention"),
    "phimoe": Family(
        {"PhimoeTopKRouter": Kept("sparsemixer takes a masked softmax for each pick")},
        "PhimoeAttention",
        slides=True,
        adjust=quirks.phimoe_adjust,
        unsupported=quirks.phimoe_unsupported,
    ),
    "qwen2_moe": Family({"Qwen2MoeTopKRouter": [f.softmax]}, "Qwen2MoeAttention"),
    "qwen3_5_moe": Family({"Qwen3_5MoeTopKRouter": [f.renormalized]}, "Qwen3_5MoeAttention"),
    "qwen3_moe": Family({"Qwen3MoeTopKRouter": [f.softmax]}, "Qwen3MoeAttention", slides=True),
    "qwen3_next": Family({"Qwen3NextTopKRouter": [f.softmax]}, "Qwen3NextAttention"),
    "qwen3_omni_moe": Family(
        {"Qwen3OmniMoeThinkerTextTopKRouter": [f.softmax]}, "Qwen3OmniMoeThinkerTextAttention"
    ),
    "qwen3_vl_moe": Family(
        {"Qwen3VLMoeTextTopKRouter": [f.renormalized]}, "Qwen3VLMoeTextAttention"
    ),
    "qwen4_exp": Family({"Qwen4ExpTextTopKRouter": [f.softmax]}, **_QWEN4),
    "qwen4_moe": Family({"Qwen4MoeTextTopKRouter": [f.softmax]}, **_QWEN4),
    "solar_open": Family({"SolarOpenTopkRouter": [f.deepseek_v3]}, "SolarOpenAttention"),
    "step3p7": Family(
        {"Step3p7TopKRouter": [f.minimax]},
        "Step3p7Attention",
        experts={"Step3p7Experts": layouts.standard},
    ),
    "zaya": Family({"ZayaRouter": [f.zaya]}),
}
# Dense models, which run on graphs only as a MoE model's assistant.
DENSE_FAMILIES = {
    "granite": Family({}, "GraniteAttention"),
    "llama": Family({}, "LlamaAttention"),
    "mistral": Family({}, "MistralAttention", slides=True),
    "qwen2": Family({}, "Qwen2Attention"),
    "qwen3": Family({}, "Qwen3Attention"),
}
_UNLISTED = Family({})
_ROUTER_NAME = re.compile(r"(Router|Gating|CDMoE)$")


def package_of(module: nn.Module) -> str:
    return type(module).__module__.removeprefix("transformers.models.").partition(".")[0]


def family_of(module: nn.Module) -> Family:
    """The entry of the package that defines it. An empty one if there is none."""
    package = package_of(module)
    return FAMILIES.get(package) or DENSE_FAMILIES.get(package, _UNLISTED)


def router_entry(module: nn.Module) -> Sequence[f.Formula] | Kept | None:
    return family_of(module).routers.get(type(module).__name__)


def formulas_of(module: nn.Module) -> Sequence[f.Formula]:
    entry = router_entry(module)
    return () if entry is None or isinstance(entry, Kept) else entry


def is_plain_attention(module: nn.Module) -> bool:
    return type(module).__name__ == family_of(module).attention


def layout_of(module: nn.Module) -> layouts.Layout | None:
    """None unless `module` holds experts in a known layout."""
    if getattr(module, "has_post_expert_norm", False):
        return None
    if all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed")):
        return layouts.standard
    return family_of(module).experts.get(type(module).__name__)


def looks_like_a_router(module: nn.Module) -> bool:
    return _ROUTER_NAME.search(type(module).__name__) is not None


def is_mixture(model: nn.Module) -> bool:
    return any(
        type(each).__name__.endswith("Experts") or looks_like_a_router(each)
        for each in model.modules()
    )
