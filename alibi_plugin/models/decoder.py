"""The stack of layers, with its position method and its cache."""

from argparse import Namespace
from typing import Any

import torch
from fairseq.data import Dictionary
from fairseq.distributed import fsdp_wrap
from fairseq.models.transformer import TransformerConfig, TransformerDecoderBase
from fairseq.modules.checkpoint_activations import checkpoint_wrapper
from torch import Tensor, nn

from alibi_plugin.errors import UserError
from alibi_plugin.limits import MAX_LENGTH
from alibi_plugin.models.config import AlibiConfig, custom_slopes
from alibi_plugin.models.layer import AlibiLayer, Context, dropped
from alibi_plugin.models.state import DecodingState
from alibi_plugin.positions import Position, PositionSettings, position_class


class AlibiDecoder(TransformerDecoderBase):
    def __init__(self, config: AlibiConfig, dictionary: Dictionary, embed_tokens: nn.Module) -> None:
        stock_flags = Namespace(**vars(config) | {"no_token_positional_embeddings": True})
        super().__init__(TransformerConfig.from_namespace(stock_flags), dictionary, embed_tokens, True)
        self.config = config
        settings = PositionSettings(
            heads=config.decoder_attention_heads,
            width=config.decoder_embed_dim,
            length=config.max_target_positions or config.tokens_per_sample + int(config.add_bos_token),
            slopes=custom_slopes(config),
            trainable_slopes=config.alibi_trainable_slopes,
        )
        # Built last, so that one seed gives every method the same other weights. The name is stock fairseq's.
        self.embed_positions: Position = position_class(config.position)(settings)
        self.keeps_own_positions = False  # set for a warm start from another position method's weights
        self._training_limit = config.max_target_positions

    def build_decoder_layer(self, cfg: TransformerConfig, no_encoder_attn: bool = True) -> nn.Module:
        layer = AlibiLayer(cfg, no_encoder_attn)
        if not cfg.checkpoint_activations:
            return fsdp_wrap(layer, min_num_params=cfg.min_params_to_wrap)
        return fsdp_wrap(checkpoint_wrapper(layer, cfg.offload_activations), min_num_params=0)

    def features(
        self,
        tokens: Tensor,
        state: DecodingState | None = None,
        last: int | None = None,
        hiddens: list[Tensor] | None = None,
    ) -> Tensor:
        """(B, T) tokens → (B, last, C) inputs of the output layer.

        With a `state`, the tokens continue those it has seen. The top layer computes only the `last` positions.
        The embeddings and each layer's output are appended to `hiddens`.
        """
        time, start = tokens.size(1), state.length if state else 0
        padding = tokens.eq(self.padding_idx)
        earlier = state.advance(padding) if state else 0
        x = self._embed(tokens, ((~padding).cumsum(1) + (earlier - 1)).clamp_(min=0))

        window = min(filter(None, [self.config.attention_window, state.window if state else None]), default=None)
        keys = time + (start if window is None else min(start, window - 1))
        bias = self.embed_positions.bias(keys, x.device, x.dtype)
        context = Context(
            position=self.embed_positions,
            slopes=bias.slopes if bias else None,
            start=start,
            padding=state.padding if state else _padding_before_tokens(padding),
            window=window,
            backend=self.config.attention_backend,
            autocast=torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else None,
        )
        for index, layer in enumerate(self.layers):
            if hiddens is not None:
                hiddens.append(x)
            wanted = last if last and index == self.num_layers - 1 else time
            x = layer(x, bias.table if bias else None, context, state.caches[index] if state else None, wanted)
        if hiddens is not None:
            hiddens.append(x)
        if self.layer_norm is not None:
            x = self.layer_norm(x)
        return x if self.project_out_dim is None else self.project_out_dim(x)

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        if self.embed_positions.max_length is not None:
            self.check_length(int(positions.max()) + 1)
        with torch.autocast(tokens.device.type, enabled=False):  # fairseq's adaptive input fails under autocast
            x = self.embed_tokens(tokens) * self.embed_scale
        for projection in (self.quant_noise, self.project_in_dim):
            x = x if projection is None else projection(x)
        if (embedded := self.embed_positions.embed(positions)) is not None:
            x = x + embedded.to(x.dtype)
        if self.layernorm_embedding is not None:
            x = self.layernorm_embedding(x)
        return dropped(self.dropout_module, x)

    def check_length(self, length: int) -> None:
        limit = self.embed_positions.max_length
        if limit is not None and length > limit:
            raise UserError(
                f"--position {self.config.position} has a table of {limit} positions and can't take {length} "
                f"tokens; use at most {limit}, or train with a larger --max-target-positions"
            )

    # fairseq's interface

    def forward(
        self,
        prev_output_tokens: Tensor,
        encoder_out: None = None,
        incremental_state: dict[str, Any] | None = None,
        features_only: bool = False,
        src_lengths: Tensor | None = None,
        return_all_hiddens: bool = False,
    ) -> tuple[Tensor, dict[str, Any]]:
        x, extra = self.extract_features(prev_output_tokens, None, incremental_state, return_all_hiddens)
        return x if features_only else self.output_layer(x), extra

    def extract_features(
        self,
        prev_output_tokens: Tensor,
        encoder_out: None = None,
        incremental_state: dict[str, Any] | None = None,
        return_all_hiddens: bool = False,
    ) -> tuple[Tensor, dict[str, Any]]:
        tokens, state = prev_output_tokens, None
        if incremental_state is not None:
            state = self.get_incremental_state(incremental_state, "state")
            state = state or DecodingState(self.num_layers, len(tokens))
            self.set_incremental_state(incremental_state, "state", state)
            # fairseq passes the whole sequence at each step.
            tokens = tokens[:, min(state.length, tokens.size(1) - 1) :]
        hiddens: list[Tensor] = []
        x = self.features(tokens, state, hiddens=hiddens if return_all_hiddens else None)
        return x, {"attn": [None], "inner_states": [hidden.transpose(0, 1) for hidden in hiddens]}

    def reorder_incremental_state(self, incremental_state: dict[str, Any], new_order: Tensor) -> None:
        if state := self.get_incremental_state(incremental_state, "state"):
            state.reorder(new_order)

    def max_positions(self) -> int:
        return self.embed_positions.max_length or self._training_limit or MAX_LENGTH

    def make_generation_fast_(self, **_: Any) -> None:
        """fairseq calls this before any inference, which --max-target-positions should not limit."""
        self._training_limit = None

    def upgrade_state_dict_named(self, state_dict: dict[str, Tensor], name: str) -> dict[str, Tensor]:
        prefix = f"{name}.embed_positions."
        own = self.embed_positions.state_dict(prefix=prefix)
        # Stock sinusoidal embeddings save placeholders that hold no weights.
        for key in (prefix + "_float_tensor", prefix + "weights"):
            if key not in own:
                state_dict.pop(key, None)
        if self.keeps_own_positions:
            for key in [key for key in state_dict if key.startswith(prefix)]:
                del state_dict[key]
            state_dict.update(own)
        return super().upgrade_state_dict_named(state_dict, name)


def _padding_before_tokens(padding: Tensor) -> Tensor | None:
    """No token can see padding that comes after it, so fairseq's right-padded batches need no mask."""
    return padding if torch.any(padding[:, :-1] & ~padding[:, 1:]) else None
