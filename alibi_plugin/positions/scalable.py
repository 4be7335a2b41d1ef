"""Scalable softmax (Nakanishi, arXiv 2501.19399), for any method: a query's scores are multiplied by s × ln(its keys).

A softmax over more keys is flatter. With the factor, one key can stand out at any length. Each head learns its s.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from alibi_plugin.attention import Bias


class ScalableSoftmax(nn.Module):
    def __init__(self, heads: int) -> None:
        super().__init__()
        self.growth = nn.Parameter(torch.zeros(heads))  # s − 1, so that weight decay pulls s to 1

    def forward(self, q: Tensor, bias: Bias | None, visible: Tensor) -> tuple[Tensor, Bias | None]:
        """For (B, H, T, D) queries that see (B, T) keys each. The bias is multiplied too."""
        dtype = torch.promote_types(q.dtype, torch.float32)
        factor = (1 + self.growth.to(dtype))[:, None] * visible.to(dtype).log()[:, None]  # (B, H, T)
        if bias is None:
            return (q * factor[..., None]).to(q.dtype), None
        return q, replace(bias, multiplier=factor if bias.multiplier is None else factor * bias.multiplier)
