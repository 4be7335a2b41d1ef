"""A plain ALiBi model for llama.cpp, as its `mpt` architecture, which allows biases and any feed-forward size."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.errors import UserError, import_extra
from alibi_plugin.interop.export import Format, Tool, ToolOutput, cannot_hold
from alibi_plugin.interop.fast_tokenizer import BPE, USER_DEFINED, piece_names, sentencepiece_model
from alibi_plugin.interop.formats.common import GELUS, gelu_factor, gelu_model_weights, renamed
from alibi_plugin.network import Transformer
from alibi_plugin.options import BOS, EOS, PAD, UNK
from alibi_plugin.text.codec import TextCodec
from alibi_plugin.text.tokenizers import SentencePiece

_NAMES = {
    "embed_tokens": "token_embd",
    "layers.{}.self_attn_layer_norm": "blk.{}.attn_norm",
    "layers.{}.self_attn.qkv": "blk.{}.attn_qkv",
    "layers.{}.self_attn.out_proj": "blk.{}.attn_output",
    "layers.{}.final_layer_norm": "blk.{}.ffn_norm",
    "layers.{}.fc1": "blk.{}.ffn_up",
    "layers.{}.fc2": "blk.{}.ffn_down",
    "layer_norm": "output_norm",
    "output_projection": "output",
}
_LEAST_CONTEXT = 2**15  # llama.cpp allocates this much by default, and its server allows no more
_UNKNOWN, _CONTROL, _UNUSED = 2, 3, 5  # kinds of piece, numbered as SentencePiece's
_PROGRAM = "llama-debug"
_EXACTLY = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--n-gpu-layers", "0")


def _write(checkpoint: Checkpoint, network: Transformer, path: Path) -> None:
    config = network.config
    writer = import_extra("gguf", "gguf").GGUFWriter(path, "mpt")
    writer.add_name(path.stem)
    writer.add_file_type(0)  # all float32
    writer.add_context_length(max(_LEAST_CONTEXT, 16 * config.tokens_per_sample))
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.decoder_layers)
    writer.add_feed_forward_length(config.decoder_ffn_embed_dim)
    writer.add_head_count(config.heads)
    writer.add_layer_norm_eps(config.norm_epsilon)
    writer.add_max_alibi_bias(8.0)
    _add_tokenizer(writer, checkpoint.codec, config.start_token)
    for name, weight in renamed(gelu_model_weights(network), _NAMES).items():
        writer.add_tensor(name, (weight.flatten(0, 2) if "qkv" in name else weight).contiguous().numpy())
    if config.activation_fn == "relu":
        # The activations are divided, and not the next weights, whose quantised scales would underflow.
        divisors = np.full(config.decoder_ffn_embed_dim, gelu_factor(config), np.float32)
        for index in range(config.decoder_layers):
            writer.add_tensor(f"blk.{index}.ffn.act.scales", divisors)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _checked_tokenizer(codec: TextCodec) -> Any:
    """SentencePiece's model, if llama.cpp would read and print text as that does."""
    if not isinstance(codec.tokenizer, SentencePiece):
        raise cannot_hold(f"the tokenizer {codec.tokenizer.name}, since it needs SentencePiece's BPE")
    model = sentencepiece_model(codec, "gguf")
    if model.trainer_spec.model_type != BPE:
        raise cannot_hold("a tokenizer that is not BPE")
    if model.normalizer_spec.precompiled_charsmap or model.normalizer_spec.remove_extra_whitespaces:
        raise cannot_hold("a tokenizer that normalises text, which llama.cpp would not")
    if not model.trainer_spec.byte_fallback:
        raise cannot_hold("a tokenizer that can't spell bytes (a --vocab-size under 400), which llama.cpp needs")
    if model.normalizer_spec.add_dummy_prefix:
        raise cannot_hold("a tokenizer that adds a space to each line, which llama.cpp would print")
    return model


def _add_tokenizer(writer: Any, codec: TextCodec, start: int) -> None:
    pieces = {each.piece: each for each in _checked_tokenizer(codec).pieces}
    names = piece_names(codec)
    kinds = [pieces[name].type if name in pieces else _UNUSED for name in names]
    kinds[BOS], kinds[PAD], kinds[EOS], kinds[UNK] = _CONTROL, _CONTROL, USER_DEFINED, _UNKNOWN
    names[UNK] = "<|unk|>"  # llama.cpp finds a marker by its name, and WikiText has the word <unk>
    writer.add_tokenizer_model("llama")
    writer.add_token_list(names)
    writer.add_token_scores([pieces[name].score if name in pieces else 0.0 for name in names])
    writer.add_token_types(kinds)
    writer.add_bos_token_id(start)
    writer.add_eos_token_id(BOS)  # which is never a target, so a line end does not stop generation
    writer.add_unk_token_id(UNK)
    writer.add_pad_token_id(PAD)
    writer.add_add_bos_token(True)
    writer.add_add_space_prefix(False)


def _run(path: Path, text: str) -> ToolOutput:
    size = str(len(text.encode()) + text.count("\n") + 64)  # at least its tokens
    with tempfile.TemporaryDirectory() as folder:
        (prompt := Path(folder, "prompt")).write_bytes(text.encode())
        words = [_PROGRAM, "--model", str(path), "--binary-file", str(prompt), "--no-escape", "--no-warmup", *_EXACTLY]
        words += ["--ctx-size", size, "--batch-size", size, "--save-logits", "--logits-output-dir", folder]
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        saved = sorted(Path(folder).glob("*.bin"), key=lambda each: len(each.name))
        if done.returncode or len(saved) != 2:
            cause = (done.stderr.strip().splitlines() or ["no message"])[-1][:160]
            raise UserError(f"{_PROGRAM} failed on the export ({cause}), so nothing was written; try a later llama.cpp")
        logits_file, ids_file = saved
        logits = torch.from_numpy(np.fromfile(logits_file, np.float32))
        return ToolOutput(np.fromfile(ids_file, np.int32).tolist(), logits[None])


GGUF = Format(
    holds=("plain",),
    write=_write,
    tool=Tool("llama.cpp", find=lambda: shutil.which(_PROGRAM), remedy=f"put its {_PROGRAM} on the PATH", run=_run),
    is_folder=False,
    normalises_text=False,
    approximates=GELUS,  # by a table in float16
)
