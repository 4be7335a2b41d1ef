"""Small random models, ours and those of `transformers`, for the tests of moving them."""

import functools
import io
import json

import sentencepiece
import tokenizers
import torch
import transformers
from helpers import TRAIN_LENGTH, WRAPPED, chain_text

from alibi_plugin.checkpoints.flags import recorded_flags
from alibi_plugin.checkpoints.record import make_record
from alibi_plugin.network import NetworkConfig, Transformer
from alibi_plugin.options import SPECIALS
from alibi_plugin.text.tokenizers import HuggingFace, Moses, SentencePiece, Tokenizer, WordPiece, train_sentencepiece
from alibi_plugin.text.vocabulary import DICTIONARY, Vocabulary

TEXT = WRAPPED + chain_text(60) + "Cafés,\ttabs and  two spaces: “naïve”.\n" * 3
LINES = TEXT.splitlines()


def sentencepiece_model(**options):
    options |= {"vocab_size": 400, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=(model := io.BytesIO()), **options
    )
    return model.getvalue()


def byte_level(specials=("<unk>", "<s>", "</s>", "<pad>")):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], 340, 1, show_progress=False, special_tokens=list(specials))
    return tokenizer.to_str()


def metaspace():
    tokenizer = tokenizers.SentencePieceUnigramTokenizer()
    tokenizer.train_from_iterator(LINES, 120, False, ["<unk>"], unk_token="<unk>")
    return tokenizer.to_str().replace('"always"', '"first"')


TOKENIZERS = {
    "bpe": lambda: SentencePiece(train_sentencepiece(LINES, 420)),
    "bpe without bytes": lambda: SentencePiece(train_sentencepiece(LINES, 150)),
    "bpe with nfkc": lambda: SentencePiece(train_sentencepiece(LINES, 420, "nfkc")),
    "unigram": lambda: SentencePiece(sentencepiece_model(byte_fallback=True)),
    "own words": lambda: SentencePiece(sentencepiece_model(model_type="bpe", user_defined_symbols=["a.b", "w1"])),
    "none": Tokenizer,
    "moses": Moses,
    "wordpiece": lambda: WordPiece(
        "\n".join(["[UNK]", "the", *"abcw123,.", *(f"##{x}" for x in "abc0123456789")]).encode()
    ),
    "byte-level": lambda: HuggingFace(byte_level().encode()),
    "metaspace": lambda: HuggingFace(metaspace().encode()),
}


@functools.cache
def vocabulary(name):
    tokenizer = TOKENIZERS[name]()
    symbols = {*(tokenizer.symbols() or tokenizer.tokenize(TEXT))} - {*SPECIALS, "\0"}
    listed = "".join(f"{symbol} 1\n" for symbol in [*sorted(symbols, reverse=True), "madeupword0000"])
    return Vocabulary(tokenizer.files() | {DICTIONARY: listed.encode()}, name)


def our_checkpoint(path, tokenizer="bpe", heads=4, **flags):
    """Every weight is random, so that no mistake hides behind a zero."""
    sizes = {
        "decoder_layers": 2,
        "decoder_embed_dim": 48,
        "decoder_ffn_embed_dim": 64,
        "decoder_attention_heads": heads,
    }
    words = vocabulary(tokenizer)
    config = NetworkConfig.from_flags(sizes | {"tokens_per_sample": TRAIN_LENGTH} | flags, words.symbols)
    torch.manual_seed(0)
    weights = shaken(Transformer(config)).state_dict(prefix="decoder.")
    if "decoder.output_projection.weight" in weights:  # tools show stray bytes differently, so it should write none
        weights["decoder.output_projection.weight"][[each.startswith("<0x") for each in words.symbols]] *= 0.1
    torch.save({"cfg": {"model": recorded_flags(config)}, "model": weights, "task_state": make_record(words)}, path)
    return path


@torch.no_grad()
def shaken(model):
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)
    return model


def their_model(folder, kind, specials=None, spare_ids=0, adds_bos=False, **settings):
    """Saves it, and returns it with its tokenizer. `specials` has the tokenizer's, by role."""
    specials = specials or {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    library = tokenizers.Tokenizer.from_str(byte_level(tuple(specials.values())))
    if adds_bos:
        library.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=library, **specials)
    sizes = {
        "hidden_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "vocab_size": len(tokenizer) + spare_ids,
    }
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes | settings))
    shaken(model).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


@torch.inference_mode()
def naive_losses(model, ids, length, start=None):
    """Of all but the first id, in windows that don't overlap. `start` replaces the first input of each."""
    losses = []
    for first in range(0, len(ids) - 1, length):
        window = torch.tensor(ids[first : first + length + 1])
        window[0] = window[0] if start is None else start
        logits = model(window[None, :-1]).logits[0].double()
        losses += (logits.logsumexp(1) - logits.gather(1, window[1:, None])[:, 0]).tolist()
    return losses


def local_task(folder, name, documents, **settings):
    """A task of lm-evaluation-harness. JSON is YAML."""
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in documents))
    files = {"data_files": {"test": str(folder / f"{name}.jsonl")}, "cache_dir": str(folder / "cache")}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    (folder / f"{name}.yaml").write_text(json.dumps(task | settings))
    return folder / f"{name}.yaml"


def ids_of(tokenizer, text):
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    return [start, *tokenizer(text, add_special_tokens=False).input_ids]
