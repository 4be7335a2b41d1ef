"""Makes a small checkpoint from the checkpoints of a run, or from a model of `transformers` in one of the FAMILIES."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from alibi_plugin.attention.bias import geometric_slopes
from alibi_plugin.checkpoints.averaging import mean_of, moving_average
from alibi_plugin.checkpoints.checkpoint import Checkpoint, recorded_flags
from alibi_plugin.checkpoints.reading import make_record
from alibi_plugin.data.corpus import first_shard
from alibi_plugin.errors import UserError
from alibi_plugin.files import built_aside
from alibi_plugin.interop.baselines import Repository, is_pretrained, quiet_transformers
from alibi_plugin.interop.export import SCORED, ToolOutput, check_in_tool, sample_text
from alibi_plugin.interop.formats.common import renamed
from alibi_plugin.network import NetworkConfig
from alibi_plugin.text.hf_tokenizer import whole_text_vocabulary
from alibi_plugin.text.vocabulary import DICTIONARY, Vocabulary

_CHECKED_LENGTH = 128  # half the sample's


@dataclass(frozen=True, kw_only=True)
class Family:
    """Its functions take the model's config in `transformers`."""

    names: dict[str, str]  # from its modules to ours, with {} for a layer's number, and `qkv` for a fused projection
    flags: Callable[[Any], dict[str, Any]]  # ours, other than the sizes
    allowed: dict[str, tuple[Any, ...]]  # its settings that we lack, and the values besides None that switch each off
    split_qkv: Callable[[Tensor, Any], Sequence[Tensor]]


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


# By the `model_type` in a model's config.json.
FAMILIES = {
    "bloom": Family(
        names={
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
        },
        flags=lambda theirs: {
            "tokens_per_sample": getattr(theirs, "seq_length", 2048),  # the published ones', which don't all say so
            "activation_fn": "gelu_accurate",
            "norm_epsilon": theirs.layer_norm_epsilon,
            "layernorm_embedding": True,
        },
        allowed={"apply_residual_connection_post_layernorm": (False,)},
        split_qkv=lambda x, theirs: x.unflatten(0, (theirs.n_head, 3, -1)).transpose(0, 1).flatten(1, 2).unbind(),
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
}


def convert(paths: list[Path], destination: Path, *, data: str | None, position: str | None, ema: bool) -> str:
    """Returns a line for the user. The last of the `paths` may be the corpus."""
    if len(paths) > 1 and data is None and (first_shard(paths[-1]) / DICTIONARY).is_file():
        data = str(paths[-1])
        paths = paths[:-1]
    if pretrained := next(filter(is_pretrained, paths), None):
        if len(paths) > 1 or ema:
            raise UserError(f"{pretrained} is a Hugging Face model; convert it by itself, without --ema")
        if data or position not in (None, "alibi"):
            raise UserError(f"{pretrained} has its own tokenizer and positions; drop DATA and --position")
        return _import_model(Repository(pretrained), destination)
    vocabulary = None if data is None else Vocabulary.from_folder(first_shard(data))
    checkpoints = [Checkpoint.open(path, position, vocabulary) for path in paths]
    checkpoint = mean_of([moving_average(each) for each in checkpoints] if ema else checkpoints)
    checkpoint.save_for_plugin(destination)
    return f"it has --position {checkpoint.config.position}; use it with --user-dir alibi_plugin"


def _import_model(repository: Repository, destination: Path) -> str:
    path = repository.path
    theirs = repository.load("AutoConfig")
    family = _family_of(theirs, path)
    flags = family.flags(theirs)
    vocabulary = whole_text_vocabulary(repository.tokenizer(), theirs.vocab_size, str(path))
    model = repository.model()
    if lost := [name for name in model.unused_weights if not name.startswith("lm_head")]:
        raise UserError(f"{path} has the weight {lost[0]}, which transformers would ignore; it can't be converted")
    weights = _weights(model, family)
    flags |= {
        "decoder_layers": theirs.num_hidden_layers,
        "decoder_embed_dim": theirs.hidden_size,
        "decoder_ffn_embed_dim": len(weights["decoder.layers.0.fc1.weight"]),
        "decoder_attention_heads": theirs.num_attention_heads,
        "share_decoder_input_output_embed": "decoder.output_projection.weight" not in weights,
        "no_scale_embedding": True,
        "dropout": 0.0,
    }
    config = NetworkConfig.from_flags(flags, vocabulary.symbols, **vocabulary.special_ids)
    cfg = {"model": recorded_flags(config), "task": {"_name": "language_modeling"}}
    with built_aside(destination) as aside:
        with aside.open("wb") as file:
            torch.save({"cfg": cfg, "model": weights, "task_state": make_record(vocabulary)}, file)
        del weights
        return _check(Checkpoint.open(aside), model, repository.load("AutoTokenizer"))


def _family_of(theirs: Any, path: Path) -> Family:
    if (family := FAMILIES.get(theirs.model_type)) is None:
        known = " and ".join(map(str.upper, FAMILIES))
        raise UserError(f"{path} is a {theirs.model_type} model, and only {known} convert; `eval` takes it as it is")
    for setting, allowed in family.allowed.items():
        value = theirs.to_dict()
        for name in setting.split("."):
            value = (value or {}).get(name)
        if value not in (None, *allowed):
            raise UserError(f"{path} has {name}={value!r}, which our network lacks; it can't be converted")
    return family


def _weights(model: Any, family: Family) -> dict[str, Tensor]:
    weights = renamed({name: x.detach() for name, x in model.named_parameters()}, family.names)
    for name in [name for name in weights if "norm" in name or name.startswith("layers.")]:
        weights.setdefault(name.replace("weight", "bias"), torch.zeros(len(weights[name])))  # ours always have one
    for name in [name for name in weights if ".qkv." in name]:
        for role, x in zip("qkv", family.split_qkv(weights.pop(name), model.config), strict=True):
            weights[name.replace("qkv", f"{role}_proj")] = x.clone()
    return {f"decoder.{name}": _narrowed(weight) for name, weight in weights.items()}


def _narrowed(weight: Tensor) -> Tensor:
    """To the precision in which it was published."""
    narrow = (weight.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return next((each for each in narrow if torch.equal(each.float(), weight)), weight)


def _check(checkpoint: Checkpoint, model: Any, tokenizer: Any) -> str:
    def run(text: str) -> ToolOutput:
        with quiet_transformers():
            ids = [checkpoint.config.start_token, *tokenizer(text, add_special_tokens=False).input_ids]
        return ToolOutput(ids, model(torch.tensor([ids]), logits_to_keep=SCORED, use_cache=False).logits[0])

    network = checkpoint.network(tokens_per_sample=_CHECKED_LENGTH)
    if network.config.slopes:
        return "not checked, since transformers ignores this model's alibi_bias_max, which the checkpoint follows"
    text = sample_text(network, checkpoint.codec, limit=getattr(model.config, "max_seq_len", None))
    return check_in_tool(network, checkpoint.codec, text, "transformers", run)
