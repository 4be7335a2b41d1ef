"""Makes a small checkpoint from the checkpoints of a run, or from a model of `transformers` of a known family."""

import re
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from alibi_plugin.checkpoints.averaging import mean_of, moving_average
from alibi_plugin.checkpoints.checkpoint import Checkpoint, save_weights
from alibi_plugin.checkpoints.flags import recorded_flags
from alibi_plugin.data.corpus import first_shard
from alibi_plugin.errors import UserError
from alibi_plugin.files import built_aside
from alibi_plugin.interop.baselines import EXPORT_TYPE, Repository, is_pretrained, quiet_transformers
from alibi_plugin.interop.export import SCORED, ToolOutput, check_in_tool, sample_text
from alibi_plugin.interop.families import FAMILIES, Family, Weights
from alibi_plugin.interop.formats.common import renamed
from alibi_plugin.network import NetworkConfig
from alibi_plugin.text.hf_tokenizer import codec_for, whole_text_vocabulary
from alibi_plugin.text.vocabulary import DICTIONARY, Vocabulary

_CHECKED_LENGTH = 128  # half the sample's
_OLD_BUFFERS = re.compile(r"lm_head.*|.*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")  # that published files hold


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
    """The model is in memory once: it reads the sample first, and then hands over its weights."""
    repository = replace(repository, runs_export_itself=True)
    path, theirs = repository.path, repository.load("AutoConfig")
    family = None if theirs.model_type == EXPORT_TYPE else _family_of(theirs, path)
    flags = family.flags(theirs) if family else recorded_flags(theirs.network_config()) | {"add_bos_token": False}
    tokenizer, model = repository.tokenizer(), repository.model()
    ends = model.generation_config.eos_token_id
    if isinstance(ends, list):
        tokenizer = tokenizer._replace(other_ends=tuple(ends))
    vocabulary = whole_text_vocabulary(tokenizer, theirs.vocab_size, str(path))
    if lost := [name for name in model.unused_weights if not _OLD_BUFFERS.fullmatch(name)]:
        raise UserError(f"{path} has the weight {lost[0]}, which transformers would ignore; it can't be converted")
    flags |= _sizes(model, family) if family else {}
    config, codec = NetworkConfig.from_flags(flags, vocabulary.symbols, **vocabulary.special_ids), codec_for(vocabulary)
    limit = getattr(theirs, "max_seq_len", None) or getattr(theirs, "max_position_embeddings", None)
    text = sample_text(replace(config, tokens_per_sample=_CHECKED_LENGTH), codec, limit)
    with torch.inference_mode(), quiet_transformers(), family.while_checked() if family else nullcontext():
        ids = [config.start_token, *repository.load("AutoTokenizer")(text, add_special_tokens=False).input_ids]
        sample = ToolOutput(ids, model(torch.tensor([ids]), logits_to_keep=SCORED, use_cache=False).logits[0])
    weights = {name: x.detach() for name, x in model.named_parameters()} if family else dict(model.state_dict())
    del model
    weights = _in_our_layout(weights, family, theirs, config) if family else _of_export(weights)
    with built_aside(destination) as aside:
        weights = {name: _narrowed(weights.pop(name)) for name in list(weights)}
        save_weights(weights, config, vocabulary, aside, was_trained=family is None)
        if getattr(getattr(theirs, "attn_config", None), "alibi_bias_max", 8) != 8:
            return "not checked, since transformers ignores this model's alibi_bias_max, which the checkpoint follows"
        return check_in_tool(Checkpoint.open(aside).network(), codec, text, "transformers", lambda text: sample)


def _family_of(theirs: Any, path: Path) -> Family:
    if (family := FAMILIES.get(theirs.model_type)) is None:
        known = ", ".join(FAMILIES)
        raise UserError(f"{path} is a {theirs.model_type} model, and `convert` reads {known}; `eval` takes it as it is")
    for setting, allowed in family.allowed.items():
        value = theirs.to_dict()
        for name in setting.split("."):
            value = (value or {}).get(name)
        if value not in (None, *allowed):
            raise UserError(f"{path} has {name}={value!r}, which our network lacks; it can't be converted")
    return family


def _sizes(model: Any, family: Family) -> dict[str, Any]:
    theirs, weights = model.config, renamed(dict(model.named_parameters()), family.names)
    return {
        "decoder_layers": theirs.num_hidden_layers,
        "decoder_embed_dim": theirs.hidden_size,
        "decoder_ffn_embed_dim": weights["layers.0.fc1.weight"].numel() // theirs.hidden_size,
        "decoder_attention_heads": theirs.num_attention_heads,
        "share_decoder_input_output_embed": "output_projection.weight" not in weights,
        "no_scale_embedding": True,
        "dropout": 0.0,
    }


def _in_our_layout(theirs_by_name: Weights, family: Family, theirs: Any, config: NetworkConfig) -> Weights:
    weights = renamed(theirs_by_name, family.names)
    theirs_by_name.clear()
    family.rearrange(weights, theirs)
    for name in [name for name in weights if ".qkv." in name]:
        for role, x in zip("qkv", family.split_qkv(weights.pop(name), theirs), strict=True):
            weights[name.replace("qkv", f"{role}_proj")] = x.clone()
    for name in [name for name in weights if name.endswith(".weight")]:  # ours always have a bias
        if config.norm == "layer" if "norm" in name else name.startswith("layers."):
            weights.setdefault(name.replace("weight", "bias"), torch.zeros(len(weights[name])))
    return weights


def _of_export(weights: Weights) -> Weights:
    names = {"lm_head.weight": "output_projection.weight"}
    return {names.get(name, name.removeprefix("model.decoder.")): weights.pop(name) for name in list(weights)}


def _narrowed(weight: Tensor) -> Tensor:
    """To the precision in which it was published."""
    narrow = (weight.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return next((each for each in narrow if torch.equal(each.float(), weight)), weight)
