"""Time for one more token as the text grows, against upstream `transformer_lm`, and the KV cache's size under QK-norm.

The model has 4 layers × 256 and 8 heads, and the batch is one text.
"""

from dataclasses import replace
from types import SimpleNamespace

import torch
from common import WORDS, benchmark_flags, benchmark_model, machine, race
from fairseq.models.transformer_lm import TransformerLanguageModel

from alibi_plugin.models.model import AlibiLanguageModel
from alibi_plugin.network import DecodingState, Transformer
from alibi_plugin.reporting.tables import print_table

STEPS, CONTEXTS = 60, (512, 4096, 16_384, 65_536)


def build_models() -> tuple[AlibiLanguageModel, TransformerLanguageModel]:
    ours, flags = benchmark_model(), benchmark_flags()
    flags.max_target_positions = 2 * max(CONTEXTS)
    task = SimpleNamespace(source_dictionary=ours.decoder.dictionary, target_dictionary=ours.decoder.dictionary)
    return ours, TransformerLanguageModel.build_model(flags, task).eval()


def upstream_cache(upstream: TransformerLanguageModel, context: int) -> dict:
    """Random, since upstream fairseq could fill it only one token at a time. Speed does not depend on the values."""
    state: dict = {}
    for layer in upstream.decoder.layers:
        keys, values = torch.randn(2, 1, layer.self_attn.num_heads, context, layer.self_attn.head_dim)
        layer.self_attn._set_input_buffer(
            state, {"prev_key": keys, "prev_value": values, "prev_key_padding_mask": None}
        )
    return state


@torch.inference_mode()
def measure(ours: AlibiLanguageModel, upstream: TransformerLanguageModel, context: int) -> dict[str, str]:
    tokens = torch.randint(4, WORDS, (1, context + STEPS))
    states = {ours: {}, upstream: upstream_cache(upstream, context)}
    ours.extract_features(tokens[:, :context], incremental_state=states[ours])
    lengths = {model: iter(range(context + 1, context + STEPS + 1)) for model in states}
    logits = {}

    def step(model: torch.nn.Module) -> None:
        logits[model] = model(tokens[:, : next(lengths[model])], incremental_state=states[model])[0]

    times = race({"ours": lambda: step(ours), "upstream": lambda: step(upstream)}, STEPS)
    if context <= 4096 and not torch.allclose(
        logits[ours], ours.output_layer(ours.decoder.predict(tokens, last=1).features), atol=1e-3
    ):
        raise SystemExit(f"wrong result: cached logits differ from a full pass at {context} tokens")
    cells = {f"{name}, ms": f"{seconds * 1e3:.2f}" for name, seconds in times.items()}
    return {"tokens so far": f"{context:,}", **cells, "speed-up": f"{times['upstream'] / times['ours']:.2f}×"}


@torch.inference_mode()
def measure_cache(ours: AlibiLanguageModel) -> list[dict[str, str]]:
    """The tokens go in a thousand at a time, and the last of each row alone."""
    network, state = Transformer(replace(ours.decoder.config, qk_norm=True)).eval(), DecodingState(4, 1)
    tokens, table = torch.randint(4, WORDS, (1, 120_000)), []
    full_pass = network.predict(tokens)
    for length in (60_000, 120_000):
        for part in tokens[:, state.length : length - 1].split(1000, dim=1):
            network.predict(part, state, last=1)
        last = slice(length - 1, length)
        expected = replace(full_pass, features=full_pass.features[:, last]).log_probs()
        if not (error := (network(tokens[:, last], state) - expected).abs().max()) < 1e-4:
            raise SystemExit(f"wrong result: the cache is {error} from a full pass at {length} tokens")
        held = sum(each._keys._buffer.nbytes + each._values._buffer.nbytes for each in state.kv_caches)
        row = {"tokens so far": f"{length:,}", "tokens kept": f"{len(state.kv_caches[0]):,}"}
        table.append(row | {"cache, MB": f"{held / 1e6:.1f}", "error": f"{error:.0e}"})
    return table


if __name__ == "__main__":
    torch.manual_seed(0)
    models = build_models()
    print(machine(), end="\n\n")
    print_table([measure(*models, context) for context in CONTEXTS], text_columns=0)
    print()
    print_table(measure_cache(models[0]), text_columns=0)
