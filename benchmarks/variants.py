"""What each position method and switch adds to the time of a training update, as a ratio to plain ALiBi's."""

import argparse
from collections.abc import Callable

import torch
from common import machine, race

from alibi_plugin.network import NetworkConfig, Transformer
from alibi_plugin.network.variant import Variant

VARIANTS = "alibi,alibi+pointer,nape,nape+key-shift+qk-norm,fox,bam,alibi+scalable-softmax,rotary"
# Layers, width, words, length, and tokens in an update.
SIZES = {"2 × 128 at 128": (2, 128, 2000, 128, 1024), "4 × 256 at 512": (4, 256, 33_280, 512, 1024)}


def updater(name: str, size: tuple[int, ...], device: str) -> Callable[[], None]:
    layers, width, words, length, batch = size
    shape = {"decoder_layers": layers, "decoder_embed_dim": width, "decoder_ffn_embed_dim": 4 * width}
    flags = shape | {"share_decoder_input_output_embed": True} | Variant.parse(name).settings
    network = Transformer(NetworkConfig(words, tokens_per_sample=length, dropout=0, **flags)).to(device)
    optimizer = torch.optim.Adam(network.parameters(), 1e-4)

    def update() -> None:
        tokens = torch.randint(4, words, (batch // length, length + 1), device=device)
        optimizer.zero_grad()
        network.loss(tokens[:, :-1], tokens[:, 1:]).backward()
        optimizer.step()

    update()
    return update


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--positions", default=VARIANTS, help="the first is the baseline")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.manual_seed(0)
    names = args.positions.split(",")
    times = [
        race({name: updater(name, size, args.device) for name in names}, args.rounds, args.device)
        for size in SIZES.values()
    ]
    print(f"{machine(args.device)}\n\n| Model | {' | '.join(SIZES)} |\n|---|{'--:|' * len(SIZES)}")
    for name in names:
        print(f"| `{name}` | {' | '.join(f'{each[name] / each[names[0]]:.2f}' for each in times)} |")


if __name__ == "__main__":
    main()
