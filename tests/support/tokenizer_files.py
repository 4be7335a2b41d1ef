"""Tokenizers as other people publish them."""

import tokenizers
from tokenizers import decoders, pre_tokenizers

INDENTED = "while a:\n    w1  a\n\n * a\n  w1\n"


def merging_json(kind):
    """It puts a space before a text that has none."""
    if kind == "bytes":
        tokenizer = tokenizers.ByteLevelBPETokenizer(add_prefix_space=True)
    else:
        tokenizer = tokenizers.SentencePieceBPETokenizer()
        tokenizer.normalizer = None
    if kind == "llama":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    tokenizer.train_from_iterator(INDENTED.splitlines() * 3, vocab_size=300, show_progress=False)
    return tokenizer
