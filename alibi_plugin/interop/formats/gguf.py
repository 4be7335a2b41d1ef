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
from alibi_plugin.interop.checking import Answer, MissingTool
from alibi_plugin.interop.fast_tokenizer import BPE, USER_DEFINED, piece_names, sentencepiece_model
from alibi_plugin.interop.plain import GELUS, Affine, Plain, affine, plain_obstacle
from alibi_plugin.network import Layer, Transformer
from alibi_plugin.options import BOS, EOS, PAD, UNK
from alibi_plugin.text.codec import TextCodec
from alibi_plugin.text.tokenizers import SentencePiece

TOOL = "llama.cpp"
NORMALISES_TEXT = False
APPROXIMATED = set(GELUS)  # by a table in float16

_LAYER_NAMES = ("attn_norm", "attn_qkv", "attn_output", "ffn_norm", "ffn_up", "ffn_down")  # by the fields of `Block`
_RELU_FACTOR = 2.0**12  # GELU(c·x) / c tends to ReLU(x)
_LEAST_CONTEXT = 2**15  # llama.cpp allocates this much by default, and its server allows no more
_UNKNOWN, _CONTROL, _UNUSED = 2, 3, 5  # kinds of piece, numbered as SentencePiece's
_EXACTLY = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--n-gpu-layers", "0")


def obstacle(checkpoint: Checkpoint) -> str | None:
    codec = checkpoint.codec
    if found := plain_obstacle(checkpoint.config, "gguf"):
        return found
    if not isinstance(codec.tokenizer, SentencePiece):
        return f"the tokenizer {codec.tokenizer.name}, since it needs SentencePiece's BPE"
    model = sentencepiece_model(codec, "gguf")
    training, rules = model.trainer_spec, model.normalizer_spec
    lacking = {
        "is not BPE": training.model_type != BPE,
        "normalises text, which llama.cpp would not": rules.precompiled_charsmap or rules.remove_extra_whitespaces,
        "can't spell bytes (a --vocab-size under 400), which llama.cpp needs": not training.byte_fallback,
        "adds a space to each line, which llama.cpp would print (`prepare`'s new ones don't)": rules.add_dummy_prefix,
    }
    return next((f"a tokenizer that {fault}" for fault, found in lacking.items() if found), None)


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
    for name, weight in _weights(network).items():
        writer.add_tensor(name, weight.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _weights(network: Transformer) -> dict[str, torch.Tensor]:
    plain, layers = Plain.of(network), (each for each in network.layers if isinstance(each, Layer))
    parts, scales = {"output_norm": plain.final_norm}, {}
    for index, (block, layer) in enumerate(zip(plain.blocks, layers, strict=True)):
        block = block._replace(qkv=Affine(block.qkv.weight.flatten(0, 2), block.qkv.bias.flatten()))
        if network.config.activation_fn == "relu":
            # The activations are divided, and not the next weights, whose quantised scales would underflow.
            up = Affine(*(_RELU_FACTOR * each for each in affine(layer.fc1)))
            block = block._replace(up=up, down=affine(layer.fc2))
            scales[f"blk.{index}.ffn.act.scales"] = torch.full_like(up.bias, _RELU_FACTOR)
        parts |= {f"blk.{index}.{name}": part for name, part in zip(_LAYER_NAMES, block, strict=True)}
    weights = {f"{name}.{kind}": x for name, part in parts.items() for kind, x in part._asdict().items()}
    return {"token_embd.weight": plain.inputs, "output.weight": plain.outputs} | weights | scales


def _add_tokenizer(writer: Any, codec: TextCodec, start: int) -> None:
    model, names = sentencepiece_model(codec, "gguf"), piece_names(codec)
    pieces = {each.piece: each for each in model.pieces}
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
