"""Time for one more token as the text grows, against stock `transformer_lm`: 4 layers × 256, 8 heads, batch 1."""

from argparse import Namespace
from types import SimpleNamespace

import torch
from common import machine, race
from fairseq.data import Dictionary
from fairseq.models.transformer_lm import TransformerLanguageModel

from alibi_plugin.models import AlibiConfig, AlibiLanguageModel
from alibi_plugin.output.tables import print_table

WORDS, HEADS, WIDTH, STEPS = 33_280, 8, 256, 40
CONTEXTS = (512, 4096, 16_384, 65_536)


def build_models() -> tuple[AlibiLanguageModel, TransformerLanguageModel]:
    dictionary = Dictionary()
    for word in range(WORDS - len(dictionary)):
        dictionary.add_symbol(str(word))
    config = AlibiConfig(
        decoder_layers=4, decoder_embed_dim=WIDTH, decoder_ffn_embed_dim=1024, decoder_attention_heads=HEADS
    )
    task = {"tokens_per_sample": 512, "add_bos_token": False, "max_target_positions": None, "tpu": False}
    ours = AlibiLanguageModel.from_config(Namespace(**vars(config) | task), dictionary, dictionary)
    flags = Namespace(**vars(ours.decoder.config) | {"max_target_positions": 2 * max(CONTEXTS)})
    stock = TransformerLanguageModel.build_model(
        flags, SimpleNamespace(source_dictionary=dictionary, target_dictionary=dictionary)
    )
    return ours.eval(), stock.eval()


def stock_cache(stock: TransformerLanguageModel, context: int) -> dict:
    """Random, since stock fairseq could fill it only one token at a time. Its speed does not depend on the values."""
    state: dict = {}
    for layer in stock.decoder.layers:
        keys, values = torch.randn(2, 1, HEADS, context, WIDTH // HEADS)
        layer.self_attn._set_input_buffer(
            state, {"prev_key": keys, "prev_value": values, "prev_key_padding_mask": None}
        )
    return state


@torch.inference_mode()
def measure(ours: AlibiLanguageModel, stock: TransformerLanguageModel, context: int) -> dict[str, str]:
    tokens = torch.randint(4, WORDS, (1, context + STEPS))
    states = {ours: {}, stock: stock_cache(stock, context)}
    ours.extract_features(tokens[:, :context], incremental_state=states[ours])
    lengths = {model: iter(range(context + 1, context + STEPS + 1)) for model in states}
    logits = {}

    def step(model: torch.nn.Module) -> None:
        logits[model] = model(tokens[:, : next(lengths[model])], incremental_state=states[model])[0]

    times = race({"ours": lambda: step(ours), "stock": lambda: step(stock)}, STEPS)
    if context <= 4096 and not torch.allclose(
        logits[ours], ours.output_layer(ours.decoder.features(tokens, last=1)), atol=1e-3
    ):
        raise SystemExit(f"wrong result: cached logits differ from a full pass at {context} tokens")
    cells = {f"{name}, ms": f"{seconds * 1e3:.1f}" for name, seconds in times.items()}
    return {"tokens so far": f"{context:,}", **cells, "speed-up": f"{times['stock'] / times['ours']:.1f}×"}


if __name__ == "__main__":
    torch.manual_seed(0)
    models = build_models()
    print(machine(), end="\n\n")
    print_table([measure(*models, context) for context in CONTEXTS], text_columns=0)
