"""A plain ALiBi model for llama.cpp, as its `mpt` architecture, which allows biases and any feed-forward size."""

import logging
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.errors import UserError, import_extra
from alibi_plugin.interop.checking import Answer, MissingTool
from alibi_plugin.interop.fast_tokenizer import BPE, USER_DEFINED, piece_names, sentencepiece_model
from alibi_plugin.interop.plain import GELUS, Affine, Plain, plain_obstacle
from alibi_plugin.network import Transformer
from alibi_plugin.options import BOS, EOS, PAD, UNK
from alibi_plugin.text.codec import TextCodec
from alibi_plugin.text.tokenizers import SentencePiece

logger = logging.getLogger(__name__)

TOOL = "llama.cpp"
NORMALISES_TEXT = False
APPROXIMATED = set(GELUS)  # by a table in float16

_LAYER_NAMES = ("attn_norm", "attn_qkv", "attn_output", "ffn_norm", "ffn_up", "ffn_down")  # by the fields of `Block`
_LEAST_CONTEXT = 2**15  # llama.cpp allocates this much by default, and its server allows no more
_UNKNOWN, _CONTROL, _UNUSED = 2, 3, 5  # kinds of piece, numbered as SentencePiece's
_EXACTLY = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--n-gpu-layers", "0")


def obstacle(checkpoint: Checkpoint) -> str | None:
    codec = checkpoint.codec
    if found := plain_obstacle(checkpoint.config):
        return found
    if not isinstance(codec.tokenizer, SentencePiece):
        return f"the tokenizer {codec.tokenizer.name}, since it needs SentencePiece's BPE"
    return None if sentencepiece_model(codec, "gguf").trainer_spec.model_type == BPE else "a tokenizer that is not BPE"


def write(checkpoint: Checkpoint, network: Transformer, path: Path) -> None:
    writer, config = import_extra("gguf", "gguf").GGUFWriter(path, "mpt"), network.config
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
    for name, weight in _weights(Plain.of(network)).items():
        writer.add_tensor(name, weight.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _weights(plain: Plain) -> dict[str, torch.Tensor]:
    parts = {"output_norm": plain.final_norm}
    for index, block in enumerate(plain.blocks):
        block = block._replace(qkv=Affine(block.qkv.weight.flatten(0, 2), block.qkv.bias.flatten()))
        parts |= {f"blk.{index}.{name}": part for name, part in zip(_LAYER_NAMES, block, strict=True)}
    weights = {f"{name}.{kind}": x for name, part in parts.items() for kind, x in part._asdict().items()}
    return {"token_embd.weight": plain.inputs, "output.weight": plain.outputs} | weights


def _add_tokenizer(writer: Any, codec: TextCodec, start: int) -> None:
    model, names = sentencepiece_model(codec, "gguf"), piece_names(codec)
    pieces = {each.piece: each for each in model.pieces}
    kinds = [pieces[name].type if name in pieces else _UNUSED for name in names]
    kinds[BOS], kinds[PAD], kinds[EOS], kinds[UNK] = _CONTROL, _CONTROL, USER_DEFINED, _UNKNOWN
    writer.add_tokenizer_model("llama")
    writer.add_token_list(names)
    writer.add_token_scores([pieces[name].score if name in pieces else 0.0 for name in names])
    writer.add_token_types(kinds)
    writer.add_bos_token_id(start)
    writer.add_eos_token_id(BOS)  # which is never a target, so a line end does not stop generation
    writer.add_unk_token_id(UNK)
    writer.add_pad_token_id(PAD)
    writer.add_add_bos_token(True)
    writer.add_add_space_prefix(model.normalizer_spec.add_dummy_prefix)
    if not codec.tokenizer.lossless:
        logger.warning("llama.cpp does not normalise text as this model's tokenizer does; give it normalised text")
    if not model.trainer_spec.byte_fallback:
        logger.warning("this vocabulary can't spell bytes, so llama.cpp fails on a character that it lacks")


def answer(path: Path, text: str) -> Answer:
    if (program := shutil.which("llama-debug")) is None:
        raise MissingTool("llama.cpp is not installed; put its llama-debug on the PATH")
    size = str(len(text.encode()) + text.count("\n") + 64)  # at least its tokens
    with tempfile.TemporaryDirectory() as folder:
        (prompt := Path(folder, "prompt")).write_bytes(text.encode())
        words = [program, "--model", str(path), "--binary-file", str(prompt), "--no-escape", "--no-warmup", *_EXACTLY]
        words += ["--ctx-size", size, "--batch-size", size, "--save-logits", "--logits-output-dir", folder]
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        saved = sorted(Path(folder).glob("*.bin"), key=lambda each: len(each.name))
        if done.returncode or len(saved) != 2:
            cause = (done.stderr.strip().splitlines() or ["no message"])[-1][:160]
            raise UserError(f"{program} failed on the export ({cause}), so nothing was written; try a later llama.cpp")
        logits, ids = np.fromfile(saved[0], np.float32), np.fromfile(saved[1], np.int32)
    return Answer(ids.tolist(), torch.from_numpy(logits)[None])
