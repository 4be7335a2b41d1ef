"""A position method whose bias depends on each layer's input, as a user would write it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from alibi_plugin.attention import DecayBias
from alibi_plugin.positions import LayerPosition, Position, register_position


class Gate(LayerPosition):
    def __init__(self, settings, sharpen):
        super().__init__()
        self.gate = torch.nn.Linear(settings.width, settings.heads)
        self.sharpen = sharpen

    def forward(self, x, q, k, place):
        levels = place.running_sum(F.logsigmoid(self.gate(x)).mT)
        multiplier = torch.log(2.0 + place.positions)[:, None] if self.sharpen else None
        return q, k, DecayBias(levels, multiplier)


class Forgetting(Position):
    @dataclass
    class Options:
        sharpen: bool = False

    def for_layer(self, index):
        return Gate(self.settings, self.options.sharpen)


register_position("forgetting", Forgetting)
