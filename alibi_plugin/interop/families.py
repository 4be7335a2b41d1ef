"""The families of `transformers` that `convert` reads: each one's names for its weights, and its settings as ours."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from alibi_plugin.attention.bias import geometric_slopes
from alibi_plugin.errors import UserError
from alibi_plugin.network.config import NORM_EPSILON
from alibi_plugin.positions.rotary import Rotary
from alibi_plugin.positions.sinusoidal import FIRST_POSITION

Weights = dict[str, Tensor]

_TANH_GELUS = dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_accurate")
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "silu": "silu", "swish": "silu", **_TANH_GELUS}
_SAME_NAMES = ("q_proj", "k_proj", "v_proj", "q_norm", "k_norm")


@dataclass(frozen=True, kw_only=True)
class Family:
    """Its functions take the model's config in `transformers`."""

    names: dict[str, str]  # from its modules to ours, with {} for a layer's number, and `qkv` for a fused projection
    flags: Callable[[Any], dict[str, Any]]  # ours, other than the sizes
    allowed: dict[str, tuple[Any, ...]]  # its settings that we lack, and the values besides None that switch each off
    rearrange: Callable[[Weights, Any], None] = lambda weights, theirs: None  # once they have our names
    split_qkv: Callable[[Tensor, Any], Sequence[Tensor]] = lambda x, theirs: x.chunk(3)
    while_checked: Callable[[], AbstractContextManager[Any]] = nullcontext


def _mpt_flags(theirs: Any) -> dict[str, Any]:
    attention = theirs.attn_config
    if attention.softmax_scale and attention.clip_qkv:
        raise UserError("our network can't have softmax_scale together with clip_qkv; this model can't be converted")
    power = attention.alibi_bias_max / 8  # the paper's smallest slope is 2⁻⁸
    slopes = ",".join(repr(slope**power) for slope in geometric_slopes(theirs.n_heads))
    return {
        "tokens_per_sample": theirs.max_seq_len,
        "activation_fn": "gelu",
        "norm_epsilon": theirs.layer_norm_epsilon,
        "clip_qkv": attention.clip_qkv or None,
        "alibi_slopes": None if power == 1 else slopes,
    }


def _split_mpt_qkv(x: Tensor, theirs: Any) -> Sequence[Tensor]:
    q, k, v = x.chunk(3)
    if scale := theirs.attn_config.softmax_scale:
        q = q * scale * math.sqrt(theirs.d_model / theirs.n_heads)
    return q, k, v


def _split_by_head(x: Tensor, theirs: Any) -> Sequence[Tensor]:
    return x.unflatten(0, (theirs.num_attention_heads, 3, -1)).transpose(0, 1).flatten(1, 2).unbind()


def _activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise UserError(f"our network lacks the activation {name!r}; this model can't be converted")
    return _ACTIVATIONS[name]


def _gpt2_weights(weights: Weights, theirs: Any) -> None:
    """Its matrices are stored transposed. Our position table has rows before the first, as fairseq's has."""
    for name in [name for name, x in weights.items() if name.startswith("layers.") and x.dim() == 2]:
        weights[name] = weights[name].T.contiguous()
    weights["embed_positions.weight"] = F.pad(weights["embed_positions.weight"], (0, 0, FIRST_POSITION, 0))


def _falcon_flags(theirs: Any) -> dict[str, Any]:
    """Falcon rounds its slopes to bfloat16, and divides the bias by √D along with the scores."""
    slopes = torch.tensor(geometric_slopes(theirs.num_attention_heads)).bfloat16().double() / math.sqrt(theirs.head_dim)
    return {
        "tokens_per_sample": theirs.max_position_embeddings,
        "activation_fn": _activation(theirs.activation),
        "norm_epsilon": theirs.layer_norm_epsilon,
        "alibi_slopes": ",".join(map(repr, slopes.tolist())),
    }


def _llama_flags(theirs: Any) -> dict[str, Any]:
    base = float(theirs.rope_parameters["rope_theta"])
    return {
        "tokens_per_sample": theirs.max_position_embeddings,
        "position": "rotary",
        "position_options": None if base == Rotary.Options.base else f"base={base!r}",
        "kv_heads": theirs.num_key_value_heads,
        "head_size": None if _head_size(theirs) * theirs.num_attention_heads == theirs.hidden_size else theirs.head_dim,
        "activation_fn": _activation(theirs.hidden_act),
        "gated_ffn": True,
        "norm": "rms",
        "norm_epsilon": theirs.rms_norm_eps,
    }


def _head_size(theirs: Any) -> int:
    return getattr(theirs, "head_dim", None) or theirs.hidden_size // theirs.num_attention_heads


def _llama_weights(weights: Weights, theirs: Any) -> None:
    """It turns channel p of a head together with channel p + D/2, and we turn neighbours."""
    for name in [name for name in weights if re.search(r"\.[qk]_(proj|norm)\.", name)]:
        weights[name] = weights[name].unflatten(0, (-1, 2, _head_size(theirs) // 2)).transpose(1, 2).flatten(0, 2)


def _qwen3_weights(weights: Weights, theirs: Any) -> None:
    """Its heads share QK-norm's gains. Ours has a fixed ε, and scaling the inputs has the effect of another."""
    _llama_weights(weights, theirs)
    heads = {"q": theirs.num_attention_heads, "k": theirs.num_key_value_heads}
    for name in list(weights):
        if found := re.fullmatch(r"(.*)([qk])_norm\.weight", name):
            weights[f"{found[1]}{found[2]}_gain"] = weights.pop(name).repeat(heads[found[2]], 1)
        elif re.search(r"\.[qk]_proj\.", name):
            weights[name] = weights[name] * math.sqrt(NORM_EPSILON / theirs.rms_norm_eps)


_BLOOM_NAMES = {
    "transformer.word_embeddings": "embed_tokens",
    "transformer.word_embeddings_layernorm": "layernorm_embedding",
    "transformer.h.{}.input_layernorm": "layers.{}.self_attn_layer_norm",
    "transformer.h.{}.self_attention.query_key_value": "layers.{}.self_attn.qkv",
    "transformer.h.{}.self_attention.dense": "layers.{}.self_attn.out_proj",
    "transformer.h.{}.post_attention_layernorm": "layers.{}.final_layer_norm",
    "transformer.h.{}.mlp.dense_h_to_4h": "layers.{}.fc1",
    "transformer.h.{}.mlp.dense_4h_to_h": "layers.{}.fc2",
    "transformer.ln_f": "layer_norm",
    "lm_head": "output_projection",
}
_LLAMA = Family(
    names={
        "model.embed_tokens": "embed_tokens",
        "model.layers.{}.input_layernorm": "layers.{}.self_attn_layer_norm",
        **{f"model.layers.{{}}.self_attn.{each}": f"layers.{{}}.self_attn.{each}" for each in _SAME_NAMES},
        "model.layers.{}.self_attn.o_proj": "layers.{}.self_attn.out_proj",
        "model.layers.{}.post_attention_layernorm": "layers.{}.final_layer_norm",
        "model.layers.{}.mlp.gate_proj": "layers.{}.fc1",
        "model.layers.{}.mlp.up_proj": "layers.{}.fc_gated",
        "model.layers.{}.mlp.down_proj": "layers.{}.fc2",
        "model.norm": "layer_norm",
        "lm_head": "output_projection",
    },
    flags=_llama_flags,
    allowed={"rope_parameters.rope_type": ("default",), "rope_parameters.partial_rotary_factor": (1,)},
    rearrange=_llama_weights,
)
_QWEN2 = replace(_LLAMA, allowed=_LLAMA.allowed | {"use_sliding_window": (False,)})

# By the `model_type` in a model's config.json.
FAMILIES = {
    "bloom": Family(
        names=_BLOOM_NAMES,
        flags=lambda theirs: {
            "tokens_per_sample": getattr(theirs, "seq_length", 2048),  # the published ones', which don't all say so
            "activation_fn": "gelu_accurate",
            "norm_epsilon": theirs.layer_norm_epsilon,
            "layernorm_embedding": True,
        },
        allowed={"apply_residual_connection_post_layernorm": (False,)},
        split_qkv=_split_by_head,
    ),
    "mpt": Family(
        names={
            "transformer.wte": "embed_tokens",
            "transformer.blocks.{}.norm_1": "layers.{}.self_attn_layer_norm",
            "transformer.blocks.{}.attn.Wqkv": "layers.{}.self_attn.qkv",
            "transformer.blocks.{}.attn.out_proj": "layers.{}.self_attn.out_proj",
            "transformer.blocks.{}.norm_2": "layers.{}.final_layer_norm",
            "transformer.blocks.{}.ffn.up_proj": "layers.{}.fc1",
            "transformer.blocks.{}.ffn.down_proj": "layers.{}.fc2",
            "transformer.norm_f": "layer_norm",
            "lm_head": "output_projection",
        },
        flags=_mpt_flags,
        # `transformers` ignores these settings of MPT's own code, so the check would miss them.
        allowed={
            "attn_config.alibi": (True,),
            "attn_config.qk_ln": (False,),
            "attn_config.prefix_lm": (False,),
            "attn_config.rope": (False,),
            "attn_config.sliding_window_size": (-1,),
            "attn_config.attn_logit_softcapping": (),
            "ffn_config.ffn_act_fn": ({"name": "gelu"}, {"name": "gelu", "approximate": "none"}),
            "norm_type": ("layernorm", "low_precision_layernorm"),
            "logit_scale": (),
            "final_logit_softcapping": (),
            "block_overrides": (),
        },
        split_qkv=_split_mpt_qkv,
    ),
    "falcon": Family(
        names=_BLOOM_NAMES,
        flags=_falcon_flags,
        allowed={
            "alibi": (True,),
            "new_decoder_architecture": (False,),
            "multi_query": (False,),
            "parallel_attn": (False,),
        },
        split_qkv=_split_by_head,
        # `transformers` also rounds slope × position to bfloat16, whose noise would hide a fault.
        while_checked=lambda: mock.patch.object(Tensor, "bfloat16", lambda x: x.to(torch.bfloat16).float()),
    ),
    "gpt2": Family(
        names={
            "transformer.wte": "embed_tokens",
            "transformer.wpe": "embed_positions",
            "transformer.h.{}.ln_1": "layers.{}.self_attn_layer_norm",
            "transformer.h.{}.attn.c_attn": "layers.{}.self_attn.qkv",
            "transformer.h.{}.attn.c_proj": "layers.{}.self_attn.out_proj",
            "transformer.h.{}.ln_2": "layers.{}.final_layer_norm",
            "transformer.h.{}.mlp.c_fc": "layers.{}.fc1",
            "transformer.h.{}.mlp.c_proj": "layers.{}.fc2",
            "transformer.ln_f": "layer_norm",
            "lm_head": "output_projection",
        },
        flags=lambda theirs: {
            "position": "learned",
            "tokens_per_sample": theirs.n_positions,
            "max_target_positions": theirs.n_positions,
            "activation_fn": _activation(theirs.activation_function),
            "norm_epsilon": theirs.layer_norm_epsilon,
        },
        allowed={
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
            "add_cross_attention": (False,),
        },
        rearrange=_gpt2_weights,
    ),
    "llama": _LLAMA,
    "mistral": replace(_LLAMA, flags=lambda theirs: _llama_flags(theirs) | {"attention_window": theirs.sliding_window}),
    "qwen2": _QWEN2,
    "qwen3": replace(_QWEN2, flags=lambda theirs: _llama_flags(theirs) | {"qk_norm": True}, rearrange=_qwen3_weights),
}
