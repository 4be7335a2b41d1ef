"""BLOOM and MPT models of `transformers` as our checkpoints."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from alibi_plugin.attention.bias import geometric_slopes
from alibi_plugin.checkpoints.checkpoint import Checkpoint, recorded_flags
from alibi_plugin.checkpoints.reading import make_record
from alibi_plugin.errors import UserError
from alibi_plugin.files import built_aside
from alibi_plugin.interop.baselines import Repository, quiet_transformers
from alibi_plugin.interop.checking import SCORED, Answer, MissingTool, compared, own_ids, sample_text
from alibi_plugin.interop.formats.bloom import LAYER_NAMES
from alibi_plugin.network import NetworkConfig
from alibi_plugin.text.hf_tokenizer import WholeTextCodec, whole_text_vocabulary

_BLOOM_LENGTH = 2048  # at which the published ones were trained; their settings don't all say
_USUAL_BIAS_MAX = 8
_EXACT_GELU = (None, {"name": "gelu"}, {"name": "gelu", "approximate": "none"})
_CHECKED_LENGTH = 128  # half the sample's
_OUR_LAYER = ("self_attn_layer_norm", "qkv", "self_attn.out_proj", "final_layer_norm", "fc1", "fc2")
_MPT_LAYER = ("norm_1", "attn.Wqkv", "attn.out_proj", "norm_2", "ffn.up_proj", "ffn.down_proj")
_ENDS = {
    "bloom": {"word_embeddings_layernorm": "layernorm_embedding", "ln_f": "layer_norm"},
    "mpt": {"norm_f": "layer_norm"},
}


def import_model(path: Path, destination: Path) -> str:
    """Returns a line on how the new checkpoint compares with the model in `transformers`."""
    repository = Repository(path)
    settings = repository.load("AutoConfig")
    if settings.model_type not in _ENDS:
        raise UserError(
            f"{path} is a {settings.model_type} model, and only BLOOM and MPT convert; `eval` takes it as it is"
        )
    flags = (_bloom_flags if settings.model_type == "bloom" else _mpt_flags)(settings, path)
    tokenizer, size = repository.tokenizer(), settings.vocab_size
    vocabulary = whole_text_vocabulary(tokenizer, size, str(path))
    model = repository.model()
    if lost := [name for name in model.unused_weights if not name.startswith("lm_head")]:
        raise UserError(f"{path} has the weight {lost[0]}, which transformers would ignore; it can't be converted")
    inputs, outputs = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    flags |= {"no_scale_embedding": True, "share_decoder_input_output_embed": inputs is outputs, "dropout": 0.0}
    flags |= {"decoder_ffn_embed_dim": 4 * settings.hidden_size, "norm_epsilon": settings.layer_norm_epsilon}
    flags |= {"decoder_embed_dim": settings.hidden_size, "decoder_layers": settings.num_hidden_layers}
    config = NetworkConfig.from_flags(
        flags | {"decoder_attention_heads": settings.num_attention_heads}, vocabulary.symbols, **vocabulary.special_ids
    )
    weights = _weights(model, config)
    cfg = {"model": recorded_flags(config), "task": {"_name": "language_modeling"}}
    with built_aside(destination) as aside:
        with aside.open("wb") as file:
            torch.save({"cfg": cfg, "model": weights, "task_state": make_record(vocabulary)}, file)
        del weights
        return _checked(Checkpoint.open(aside), model, repository.load("AutoTokenizer"), tokenizer.start)


def _bloom_flags(settings: Any, path: Path) -> dict[str, Any]:
    _refuse(path, apply_residual_connection_post_layernorm=settings.apply_residual_connection_post_layernorm)
    length = getattr(settings, "seq_length", _BLOOM_LENGTH)
    return {"tokens_per_sample": length, "activation_fn": "gelu_accurate", "layernorm_embedding": True}


def _mpt_flags(settings: Any, path: Path) -> dict[str, Any]:
    attention = settings.attn_config
    unusual = {"qk_ln": attention.qk_ln, "prefix_lm": attention.prefix_lm, "logit_scale": settings.logit_scale}
    unusual |= {"learned_positions": not attention.alibi, "rms_norm": "rms" in settings.norm_type}
    # Later settings of MPT's own code. `transformers` ignores them, so the check would miss them.
    feed_forward = getattr(settings, "ffn_config", None) or {}
    unusual |= {name: getattr(attention, name, None) for name in ("rope", "attn_logit_softcapping")}
    unusual |= {name: getattr(settings, name, None) for name in ("final_logit_softcapping", "block_overrides")}
    unusual["sliding_window_size"] = getattr(attention, "sliding_window_size", -1) != -1
    unusual["ffn_act_fn"] = feed_forward.get("ffn_act_fn") not in _EXACT_GELU
    _refuse(path, **unusual, softmax_scale_and_clip_qkv=attention.softmax_scale and attention.clip_qkv)
    flags = {"tokens_per_sample": settings.max_seq_len, "activation_fn": "gelu", "clip_qkv": attention.clip_qkv or None}
    if attention.alibi_bias_max != _USUAL_BIAS_MAX:
        power = attention.alibi_bias_max / _USUAL_BIAS_MAX
        flags["alibi_slopes"] = ",".join(repr(slope**power) for slope in geometric_slopes(settings.n_heads))
    return flags


def _refuse(path: Path, **unusual: Any) -> None:
    if found := [name for name, value in unusual.items() if value]:
        raise UserError(f"{path} has {found[0]}, which our network lacks; it can't be converted")


def _weights(model: Any, config: NetworkConfig) -> dict[str, Tensor]:
    is_bloom = model.config.model_type == "bloom"
    names = dict(_ENDS[model.config.model_type])
    for index in range(config.decoder_layers):
        pairs = zip(LAYER_NAMES if is_bloom else _MPT_LAYER, _OUR_LAYER, strict=True)
        names |= {f"{'h' if is_bloom else 'blocks'}.{index}.{old}": f"layers.{index}.{new}" for old, new in pairs}
    weights = {"embed_tokens.weight": model.get_input_embeddings().weight.detach()}
    if not config.share_decoder_input_output_embed:
        weights["output_projection.weight"] = model.get_output_embeddings().weight.detach()
    for old, new in names.items():
        module = model.transformer.get_submodule(old)
        bias = module.weight.new_zeros(len(module.weight)) if module.bias is None else module.bias
        for kind, x in (("weight", module.weight.detach()), ("bias", bias.detach())):
            parts = _unfused(x, model.config) if new.endswith("qkv") else {"": x}
            weights |= {f"{new.removesuffix('qkv')}{name}.{kind}": part for name, part in parts.items()}
    return {f"decoder.{name}": _narrowed(weight) for name, weight in weights.items()}


def _narrowed(weight: Tensor) -> Tensor:
    """To the precision in which it was published."""
    narrow = (weight.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return next((each for each in narrow if torch.equal(each.float(), weight)), weight)


def _unfused(x: Tensor, settings: Any) -> dict[str, Tensor]:
    heads = settings.num_attention_heads
    if settings.model_type == "bloom":
        q, k, v = (each.flatten(0, 1) for each in x.unflatten(0, (heads, 3, -1)).unbind(1))
    else:
        q, k, v = x.chunk(3)
        if scale := settings.attn_config.softmax_scale:
            q = q * scale * math.sqrt(settings.hidden_size / heads)
    return {f"self_attn.{role}_proj": each.clone() for role, each in zip("qkv", (q, k, v), strict=True)}


def _checked(checkpoint: Checkpoint, model: Any, tokenizer: Any, start: int) -> str:
    codec, limit = WholeTextCodec(checkpoint.vocabulary), getattr(model.config, "max_seq_len", math.inf)
    network = checkpoint.network(tokens_per_sample=_CHECKED_LENGTH)
    text = sample_text(network, codec, limit)

    def answer() -> Answer:
        if checkpoint.config.slopes:
            raise MissingTool("transformers ignores this model's alibi_bias_max, which the checkpoint follows")
        with quiet_transformers():
            ids = [start, *tokenizer(text, add_special_tokens=False).input_ids]
        logits = model(torch.tensor([ids]), logits_to_keep=SCORED, use_cache=False).logits[0]
        return Answer(ids, logits)

    return compared(network, own_ids(network, codec, text), "transformers", answer)
