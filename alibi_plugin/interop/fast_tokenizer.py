"""A checkpoint's tokenizer and dictionary as one tokenizer.json, which gives the model's own ids."""

import json
import re
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from alibi_plugin.errors import UserError, import_extra
from alibi_plugin.options import BOS, EOS, PAD, SPECIALS, UNK
from alibi_plugin.text.codec import BLANK_LINE, TextCodec
from alibi_plugin.text.hf_tokenizer import WholeTextCodec
from alibi_plugin.text.tokenizers import HuggingFace, Moses, SentencePiece

SPACE = "▁"
UNIGRAM, BPE = 1, 2  # SentencePiece's kinds of model,
NORMAL, USER_DEFINED = 1, 4  # and of piece

_NEVER = -1e6  # a Unigram score
# Other tools find these markers in a text by name, and ordinary texts have fairseq's names: <s> is an HTML tag.
_END, _PADDING = "<|eos|>", "<|pad|>"


def fast_tokenizer(codec: TextCodec, start: int) -> Tokenizer:
    """It puts `start` before each text."""
    if isinstance(codec, WholeTextCodec):
        tokenizer = Tokenizer.from_str(codec.tokenizer.library.to_str())
    else:
        tokenizer = _by_line(codec)
    first = {"id": "first", "ids": [start], "tokens": [tokenizer.id_to_token(start)]}
    tokenizer.post_processor = processors.TemplateProcessing("first $A", "first $A $B", [first])
    return tokenizer


def tokenizer_settings(codec: TextCodec, tokenizer: Tokenizer) -> dict[str, Any]:
    """For tokenizer_config.json. A line end is no BOS or EOS there, since decoding would drop it."""
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "padding_side": "left",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    if not isinstance(codec, WholeTextCodec):
        return settings | {"pad_token": _PADDING, "eos_token": _END}
    start = tokenizer.id_to_token(codec.start_id)
    markers = [each.content for each in tokenizer.get_added_tokens_decoder().values() if each.special]
    return settings | {
        "bos_token": None if start == "\n" else start,
        "eos_token": codec.end_of_text,
        # Collators drop the labels that equal this, so a model that pads with its EOS would never learn to stop.
        "pad_token": next((each for each in markers if re.fullmatch(r"(?i)\W+pad(ding)?\W+", each)), codec.end_of_text),
        "split_special_tokens": codec.tokenizer.library.encode_special_tokens,
    }


def sentencepiece_model(codec: TextCodec, extra: str) -> Any:
    import_extra("google.protobuf", extra)
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    _check_nothing_is_missing(codec)
    return ModelProto.FromString(codec.tokenizer.model)


def piece_names(codec: TextCodec) -> list[str]:
    """By id. The dictionary knows some pieces only by number, and a line end as </s>."""
    names = list(codec.symbols)
    for index, symbol in getattr(codec.tokenizer, "pieces", {}).items():
        if symbol == f"<#{index}>" and symbol in codec.vocabulary.ids:
            library = codec.tokenizer.library  # type: ignore[attr-defined]
            piece = library.id_to_token(index) if isinstance(library, Tokenizer) else library.id_to_piece(index)
            names[codec.vocabulary.ids[symbol]] = symbol if piece in (*SPECIALS, "\n") else str(piece)
    names[BOS], names[PAD], names[EOS] = _END, _PADDING, "\n"
    return names


def _by_line(codec: TextCodec) -> Tokenizer:
    """Each line is tokenized by itself, as in training. A line end is not special, so that decoding keeps it."""
    match codec.tokenizer:
        case Moses():
            raise UserError("no other tool cuts text by Moses's rules; export a model of `prepare`'s default tokenizer")
        case HuggingFace():
            tokenizer = _from_hugging_face(codec, codec.tokenizer)
        case SentencePiece():
            tokenizer = _from_sentencepiece(codec)
        case _:
            tokenizer = _from_words(codec)
    steps: list[Any] = [normalizers.Replace(Regex(r"\r(?=\n)|\r\z"), "")]
    if codec.drops_blank_lines:
        steps.append(normalizers.Replace(Regex(BLANK_LINE), ""))
    if not codec.tokenizer.pretokenized:
        steps.append(normalizers.NFC())
    if tokenizer.normalizer is not None:
        steps.append(tokenizer.normalizer)
    tokenizer.normalizer = normalizers.Sequence(steps)
    if codec.drops_blank_lines and tokenizer.normalizer.normalize_str("\n") != "\n":
        raise UserError("a --document-mask model needs line ends that its tokenizer drops; export one of the default")
    # To find blank lines, the normalizer must see the text before it is cut into lines.
    tokenizer.add_tokens([AddedToken("\n", normalized=codec.drops_blank_lines)])
    return tokenizer


def _numbered(names: list[str]) -> dict[str, int]:
    return {name: index for index, name in enumerate(names)}


def _check_nothing_is_missing(codec: TextCodec) -> None:
    if missing := set(codec.tokenizer.symbols()) - codec.vocabulary.ids.keys():
        raise UserError(
            f"the dictionary lacks {len(missing):,} of the tokenizer's pieces, so other tools would cut text "
            "differently; train on a corpus that was prepared without --srcdict or a threshold"
        )


def _from_words(codec: TextCodec) -> Tokenizer:
    tokenizer = Tokenizer(models.WordLevel(_numbered(piece_names(codec)), SPECIALS[UNK]))
    markers = {SPECIALS[BOS]: _END, SPECIALS[EOS]: "\n"}
    steps = [normalizers.Replace(Regex(rf"(?<!\S){word}(?!\S)"), name) for word, name in markers.items()]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n|[^\s\x1c-\x1f]+"), "removed", invert=True)
    with_spaces = decoders.Replace(Regex(r"\A"), " ")
    tokenizer.decoder = decoders.Sequence([with_spaces, decoders.Fuse(), decoders.Replace(Regex(" ?\n ?"), "\n")])
    return tokenizer


def _from_sentencepiece(codec: TextCodec) -> Tokenizer:
    model = sentencepiece_model(codec, "transformers")
    rules = model.normalizer_spec
    if model.trainer_spec.model_type not in (UNIGRAM, BPE) or model.trainer_spec.treat_whitespace_as_suffix:
        raise UserError("only SentencePiece's usual BPE and unigram models can be exported; train with one of those")
    tokenizer = Tokenizer(_subword_model(model, piece_names(codec)))
    steps: list[Any] = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"^ +| +$| +(?= )"), ""))
    if rules.add_dummy_prefix:
        steps.append(normalizers.Replace(Regex(r"^(?=.)"), " "))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    if apart := _standing_apart(model):
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(apart)), "isolated")
    unknown = decoders.Replace(Regex(rf"\A{SPECIALS[UNK]}\z"), model.trainer_spec.unk_surface)
    undoing = [unknown, decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if rules.add_dummy_prefix:  # a text's first space stays, since `pipeline` decodes a continuation by itself
        undoing.append(decoders.Replace("\n ", "\n"))
    tokenizer.decoder = decoders.Sequence(undoing)
    return tokenizer


def _standing_apart(model: Any) -> list[str]:
    """Patterns for the model's own words. A unigram model would also prefer a marker's name to unknown characters."""

    def escaped(text: str) -> str:
        return "".join(f"\\x{{{ord(each):x}}}" for each in text)

    words = sorted((each.piece for each in model.pieces if each.type == USER_DEFINED), key=len, reverse=True)
    known = "".join(each.piece for each in model.pieces if len(each.piece) == 1)
    unknown = [f"[^{escaped(known)}]+"] if model.trainer_spec.model_type == UNIGRAM else []
    return [*map(escaped, words), *unknown]


def _subword_model(model: Any, names: list[str]) -> Any:
    scores = {each.piece: each.score for each in model.pieces if each.type in (NORMAL, USER_DEFINED)}
    spells_bytes = model.trainer_spec.byte_fallback
    if model.trainer_spec.model_type == UNIGRAM:
        return models.Unigram([(name, scores.get(name, _NEVER)) for name in names], UNK, spells_bytes)
    # SentencePiece joins any two pieces that make a third, and the one with the highest score first.
    ranked = sorted(scores, key=lambda each: -scores[each])
    cuts = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece)))
    merges = [pair for pair in cuts if pair[0] in scores and pair[1] in scores]
    has_own_words = any(each.type == USER_DEFINED and len(each.piece) > 1 for each in model.pieces)
    options = {"unk_token": SPECIALS[UNK], "fuse_unk": True, "byte_fallback": spells_bytes}
    return models.BPE(_numbered(names), merges, ignore_merges=has_own_words, **options)


def _from_hugging_face(codec: TextCodec, source: HuggingFace) -> Tokenizer:
    saved = json.loads(source.library.to_str())
    _check_nothing_is_missing(codec)
    ours = {index: codec.vocabulary.ids[symbol] for index, symbol in source.pieces.items()}
    names = piece_names(codec)
    kept = [each for each in saved["added_tokens"] if names[ours[each["id"]]] == each["content"]]
    saved |= {"added_tokens": [each | {"id": ours[each["id"]]} for each in kept], "post_processor": None}
    _renumber_model(saved["model"], names, ours)
    tokenizer = Tokenizer.from_str(json.dumps(saved).replace('"prepend_scheme": "first"', '"prepend_scheme": "always"'))
    tokenizer.decoder = _line_decoder(source)
    return tokenizer


def _line_decoder(source: HuggingFace) -> Any:
    """A text's first space stays, since `pipeline` decodes a continuation by itself. One after a line end may go."""
    given = source.without_first_space().library.decoder
    if source.detokenize(source.tokenize("a") * 2) == source.detokenize(source.tokenize("a")) * 2:
        return given
    steps = [given] if given else [decoders.Replace(Regex(r"\A"), " ")]
    if isinstance(given, decoders.WordPiece):
        spacing = decoders.Replace(Regex(r"\A"), " "), decoders.Replace(f" {given.prefix}", "")
        steps = [*spacing, decoders.WordPiece(prefix="", cleanup=given.cleanup)]
    added = "\n " if source.lossless else " ?\n ?"
    if source.merges_first_space:
        added = r"\n (?! )"
    return decoders.Sequence([*steps, decoders.Fuse(), decoders.Replace(Regex(added), "\n")])


def _renumber_model(model: dict[str, Any], names: list[str], ours: dict[int, int]) -> None:
    if model["type"] == "Unigram":
        scores = {ours[index]: score for index, (_, score) in enumerate(model["vocab"])}
        model["unk_id"] = None if model["unk_id"] is None else ours[model["unk_id"]]
        model["vocab"] = [(name, scores.get(index, _NEVER)) for index, name in enumerate(names)]
        return
    if model.get("unk_token") in model["vocab"]:
        model["unk_token"] = names[ours[model["vocab"][model["unk_token"]]]]
    model["vocab"] = _numbered(names)
    pairs = (each.split(" ") if isinstance(each, str) else each for each in model.get("merges", ()))
    prefix = model.get("continuing_subword_prefix") or ""
    if "merges" in model:  # a piece that was renamed, such as "<s>", can't be reached any more
        model["merges"] = [[a, b] for a, b in pairs if {a, b, a + b.removeprefix(prefix)} <= model["vocab"].keys()]
