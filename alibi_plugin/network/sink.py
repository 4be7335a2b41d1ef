"""An attention sink (Xiao et al., arXiv 2309.17453): a learned key and value, where heads can put spare attention."""

import math

import torch
from torch import Tensor, nn

from alibi_plugin.attention.call import Sink
from alibi_plugin.network.config import NetworkConfig
from alibi_plugin.positions import TokenPositions


class AttentionSink(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.is_late = config.late_sink
        self.gain = math.sqrt(config.width)  # a step is then as large for these as for a matrix's small entries
        self.key, self.value = (nn.Parameter(torch.zeros(config.key_heads, config.head_width)) for _ in range(2))

    @torch.no_grad()
    def set(self, key: Tensor, value: Tensor) -> None:
        self.key.copy_(key / self.gain)
        self.value.copy_(value / self.gain)

    def forward(self, q: Tensor, place: TokenPositions) -> Sink | None:
        """For (B, H, N, D) queries of the last N tokens, before any rotation."""
        if self.is_late and place.window is None:
            return None
        dtype = torch.promote_types(q.dtype, torch.float32)
        key = self.key.to(dtype).repeat_interleave(q.size(1) // len(self.key), dim=0)
        with torch.autocast(q.device.type, enabled=False):
            scores = torch.einsum("bhnd,hd->bhn", q.to(dtype), key * (self.gain / math.sqrt(q.size(3))))
        if self.is_late and place.window is not None:  # it stands for the first token, which must not count twice
            scores = scores.masked_fill(place.positions[:, None, -q.size(2) :] < place.window, -math.inf)
        return Sink(scores, self.gain * self.value.to(dtype)[None, :, None])
