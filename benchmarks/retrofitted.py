"""A retrofitted rotary model against the original in `transformers`: one window of 16,384 tokens, and the KV cache.

Beyond its limit, the original attends to every key and predicts badly, so the losses are compared within the limit.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from common import machine, seconds
from transformers import AutoModelForCausalLM

import alibi_plugin
from alibi_plugin.data.corpus import read_split
from alibi_plugin.network import DecodingState

TOKENS = 16_384


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("original", help="its name or folder")
    parser.add_argument("retrofitted", type=Path)
    args = parser.parse_args()
    ours = alibi_plugin.load(args.retrofitted, device="cpu").network
    theirs = AutoModelForCausalLM.from_pretrained(args.original, dtype=torch.float32).eval()
    ids = torch.tensor(read_split(args.data, "test").ids[None, : TOKENS + 1].astype(int))
    inputs, target, losses, window = ids[:, :-1], ids[:, 1:], {}, ours.widest_window

    def their_losses() -> torch.Tensor:
        features = theirs.base_model(inputs, use_cache=False).last_hidden_state[0]
        parts = zip(features.split(1024), target[0].split(1024), strict=True)  # all logits would take gigabytes
        return torch.cat([F.cross_entropy(theirs.lm_head(x), y, reduction="none") for x, y in parts])

    sides = {"transformers": their_losses, "ours": lambda: ours.predict(inputs).nll(target)[0]}
    print(machine())
    for name, side in sides.items():
        speed = TOKENS / seconds(lambda: losses.update({name: side()}))  # noqa: B023
        print(f"{name}: {speed:,.0f} tokens/s, perplexity {losses[name].mean().exp():,.2f}")
    if not (losses["ours"] - losses["transformers"])[:window].mean().abs() < 1e-4:
        raise SystemExit("wrong result: the losses differ within the window")
    state = DecodingState(ours.num_layers, 1)
    for part in inputs[:, : 3 * window].split(window, dim=1):
        for step in (part[:, :-1], part[:, -1:]):
            ours.predict(step, state, last=1)
        held = sum(each._keys._buffer.nbytes + each._values._buffer.nbytes for each in state.kv_caches)
        print(f"KV cache after {state.length:,} tokens: {len(state.kv_caches[0]):,} tokens in {held / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
