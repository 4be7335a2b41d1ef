"""The whole language model: embeddings, layers and the output."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from alibi_plugin.attention import DistanceBias
from alibi_plugin.errors import UserError
from alibi_plugin.kernels.common import has_values
from alibi_plugin.kernels.products import project
from alibi_plugin.network.adaptive import AdaptiveInput, AdaptiveSoftmax, draw_embedding
from alibi_plugin.network.config import NetworkConfig
from alibi_plugin.network.dropout import Dropout
from alibi_plugin.network.layer import Layer, Observer, SelfAttention, SharedInputs, narrowest, visible_keys
from alibi_plugin.network.loss import Choice, log_softmax
from alibi_plugin.network.packing import Packing
from alibi_plugin.network.pointer import NeuralCache, Past, Pointer
from alibi_plugin.network.prediction import Prediction
from alibi_plugin.network.state import DecodingState
from alibi_plugin.positions import Position
from alibi_plugin.positions.alibi import Alibi
from alibi_plugin.positions.applying import position_embeddings, shared_bias


class Transformer(nn.Module):
    """As in `Layer`, the order of the weights is upstream fairseq's."""

    def __init__(self, config: NetworkConfig) -> None:
        nn.Module.__init__(self)  # by name, since the fairseq adapter puts another base class behind this one
        self.config, width = config, config.width
        self.embed_tokens: Any = _token_embedding(config)
        plain_input = not config.adaptive_input
        self.quant_noise = nn.Linear(width, width, False) if plain_input and config.quant_noise_pq > 0 else None
        self.project_in_dim = _projection(config.input_width, width) if plain_input else None
        self.layernorm_embedding = config.new_norm() if config.layernorm_embedding else None
        self.dropout = Dropout(config.dropout)
        layers = [Layer(config, index) for index in range(config.decoder_layers)]
        self.layers: Any = nn.ModuleList(layers)
        self.layer_norm = None if config.post_norm or config.no_decoder_final_norm else config.new_norm()
        self.project_out_dim = _projection(width, config.output_width)
        self.adaptive_softmax: AdaptiveSoftmax | None = None
        if config.adaptive_softmax_cutoff is None:
            self.output_projection = _output_projection(config, self.embed_tokens)
        else:
            self.adaptive_softmax = AdaptiveSoftmax(config, self.embed_tokens)
        # Last, so that one seed gives every method the same other weights.
        self.embed_positions = config.new_position()
        attach_layer_positions(self.embed_positions, (layer.self_attn for layer in layers))
        self.pointer = Pointer(config.output_width, config.tokens_per_sample) if config.pointer else None
        self.neural_cache: NeuralCache | None = None
        if config.freeze_embeddings:
            self.embed_tokens.requires_grad_(False)
            (self.adaptive_softmax or self.output_projection).requires_grad_(False)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    @property
    def copy_heads(self) -> dict[str, Pointer | NeuralCache]:
        heads = {"pointer": self.pointer, "neural_cache": self.neural_cache}
        return {name: head for name, head in heads.items() if head is not None}

    @property
    def widest_window(self) -> int | None:
        windows = [layer.self_attn.window for layer in self.layers]
        return None if None in windows else max(windows)

    def forward(self, tokens: Tensor, state: DecodingState | None = None, target: Tensor | None = None) -> Tensor:
        """(B, T) tokens → (B, T, V) log-probabilities of the next or, given a `target`, its `loss`."""
        if target is None:
            return self.predict(tokens, state).log_probs()
        if self.adaptive_softmax is None or torch.compiler.is_compiling():
            return self.predict(tokens, state).loss(target)
        # Each read makes the host wait for a GPU, so the two that this step needs are made as one.
        counts = [_padding_before_tokens(tokens == self.config.pad_id), *self.adaptive_softmax.band_sizes(target)]
        masks_padding, *band_sizes = torch.stack(counts).tolist()
        return self.predict(tokens, state, masks_padding=masks_padding > 0).loss(target, band_sizes)

    def loss(self, tokens: Tensor, target: Tensor) -> Tensor:
        """The summed nats of the (B, T) targets that are not padding, without ever holding all the logits."""
        return self(tokens, target=target)

    def predict(
        self,
        tokens: Tensor,
        state: DecodingState | None = None,
        last: int | None = None,
        hiddens: list[Tensor] | None = None,
        **inputs: Any,
    ) -> Prediction:
        """What follows each of the `last` of (B, T) tokens. With a `state`, they continue those that it has seen.

        The embeddings and each layer's output are appended to `hiddens`. `_begin` describes the other inputs.
        """
        x, shared = self._begin(tokens, state, **inputs)
        last, heads = min(last or x.size(1), x.size(1)), self.copy_heads
        # The top layer need not compute the other positions, unless something points at them.
        x = self._through_layers(x, shared, state, None if heads else last, hiddens)
        remember = partial(_with_earlier, state, shared.window)
        past = Past(
            remember("tokens", tokens) if heads else tokens, shared.documents, shared.window, self.config.pad_id
        )
        return Prediction(
            features=x[:, -last:] if last < x.size(1) else x,
            softmax=self._softmax,
            choices=self._choices,
            copy_attentions=tuple(head(x, last, past, partial(remember, name)) for name, head in heads.items()),
            pad_id=self.config.pad_id,
        )

    def as_window(self, tokens: Tensor) -> Tensor:
        """(B, T) inputs that were cut out of a text, as the model expects them."""
        return F.pad(tokens[:, 1:], (1, 0), value=self.config.eos_id) if self.config.needs_start else tokens

    def check_length(self, length: int) -> None:
        limit = self.embed_positions.max_length
        if limit is not None and length > limit:
            raise UserError(
                f"--position {self.config.position} has a table of {limit} positions and can't take {length} "
                f"tokens; use at most {limit}, train with a larger --max-target-positions, or run `alibi-lm retrofit`"
            )

    def lasting_reaches(self) -> list[int | None]:
        """For each layer, the distance from which its KV cache drops keys, whatever the text."""
        return [layer.self_attn.lasting_reach(self.embed_positions) for layer in self.layers]

    def _begin(
        self,
        tokens: Tensor,
        state: DecodingState | None,
        observer: Observer | None = None,
        embeddings: Tensor | None = None,
        packed: Tensor | None = None,
        masks_padding: bool | None = None,
    ) -> tuple[Tensor, SharedInputs]:
        """The first layer's input, and what the layers share. `embeddings` replace the tokens' own.

        `packed` has (B, T) positions that start again at 0 for each example in a row, and goes with no `state`.
        """
        padding, start = tokens == self.config.pad_id, state.length if state else 0
        earlier = state.advance(padding) if state else 0
        positions = row_positions = ((~padding).cumsum(1) + (earlier - 1)).clamp_(min=0)
        window = narrowest(self.widest_window, state.window if state else None)
        keys, documents = visible_keys(start, tokens.size(1), window), None
        if self.config.document_mask:
            packing = Packing.of(tokens == self.config.eos_id, state.packing if state else None)
            positions, documents = positions.minimum(packing.positions), packing.documents(keys)
            if state:
                state.packing = packing
        if packed is not None:
            positions = positions.minimum(packed)
            documents = ((positions == 0) & ~padding).cumsum(1)
        limit = self.embed_positions.max_length
        if limit is not None and (state or tokens.size(1) > limit):  # padding and documents may shorten it
            self.check_length(int(positions.max()) + 1)
        if masks_padding is None and not state:
            masks_padding = torch.compiler.is_compiling() or bool(_padding_before_tokens(padding))
        x = self.embed(tokens, positions, embeddings)
        visible_padding = padding if masks_padding else None
        return x, SharedInputs(
            method=self.embed_positions,
            bias=self._shared_bias(keys, x, state),
            positions=positions,
            row_positions=row_positions,
            start=start,
            padding=state.padding if state else visible_padding,
            window=window,
            documents=documents,
            observer=observer,
        )

    def _shared_bias(self, keys: int, x: Tensor, state: DecodingState | None) -> DistanceBias | None:
        """Another method's bias may change with the length, so only ALiBi's is kept from step to step."""
        method = self.embed_positions
        if state is None or type(method) is not Alibi or not has_values(x):
            return shared_bias(method, keys, x)
        if state.stretch != method.stretch and any(kv_cache.reach for kv_cache in state.kv_caches):
            raise UserError("this KV cache drops keys by the slopes that it began with; interpolate before it begins")
        keys = visible_keys(keys - x.size(1), x.size(1), state.reach)
        if torch.is_grad_enabled():
            state.bias, state.stretch = None, method.stretch
            return shared_bias(method, keys, x)
        if state.bias is None or state.bias.table.size(1) < keys or state.stretch != method.stretch:
            state.bias, state.stretch = shared_bias(method, 2 * keys, x), method.stretch
        return state.bias

    def embed(self, tokens: Tensor, positions: Tensor, embeddings: Tensor | None = None) -> Tensor:
        """(B, T, C): the first layer's input."""
        x = self.unnormalised_embeddings(tokens, positions, embeddings)
        return self.dropout(_optionally(self.layernorm_embedding, x))

    def unnormalised_embeddings(self, tokens: Tensor, positions: Tensor, embeddings: Tensor | None = None) -> Tensor:
        with torch.autocast(tokens.device.type, enabled=False):  # the residual stream keeps the weights' precision
            x = self.embed_tokens(tokens.clamp(min=0)) if embeddings is None else embeddings
            x = x * (1.0 if self.config.no_scale_embedding else math.sqrt(self.config.width))
        x = _optionally(self.project_in_dim, _optionally(self.quant_noise, x))
        added = position_embeddings(self.embed_positions, positions)
        return x if added is None else x + added.to(x.dtype)

    def _through_layers(
        self,
        x: Tensor,
        shared: SharedInputs,
        state: DecodingState | None,
        last: int | None,
        hiddens: list[Tensor] | None,
    ) -> Tensor:
        for index, layer in self._kept_layers():
            if hiddens is not None:
                hiddens.append(x)
            is_top = index == self.num_layers - 1
            x = layer(x, shared, state.kv_caches[index] if state else None, last if is_top else None)
        if hiddens is not None:
            hiddens.append(x)
        return _optionally(self.project_out_dim, _optionally(self.layer_norm, x))

    def _kept_layers(self) -> Iterator[tuple[int, nn.Module]]:
        """All, except under LayerDrop (Fan et al., arXiv 1909.11556)."""
        if not (self.training and self.config.decoder_layerdrop):
            return enumerate(self.layers)
        kept = torch.rand(self.num_layers) > self.config.decoder_layerdrop
        return ((index, layer) for index, layer in enumerate(self.layers) if kept[index])

    def _softmax(self, features: Tensor) -> Tensor:
        if self.adaptive_softmax is not None:
            return self.adaptive_softmax.log_probs(features)
        return log_softmax(project(self.output_projection, features))

    def _choices(self, features: Tensor, target: Tensor, band_sizes: list[int] | None = None) -> list[Choice]:
        if self.adaptive_softmax is None:
            return [Choice(features, self.output_projection.weight, target, slice(None))]
        return list(self.adaptive_softmax.choices(self.adaptive_softmax.dropout(features), target, band_sizes))


def _with_earlier(state: DecodingState | None, window: int | None, slot: str, values: Tensor) -> Tensor:
    """(B, T, …) → (B, S, …)."""
    return values if state is None else state.copying[slot].extend(values[:, None], window)[:, 0]


def attach_layer_positions(method: Position, attentions: Iterable[SelfAttention]) -> None:
    for index, attention in enumerate(attentions):
        attention.position = method.for_layer(index)


def _token_embedding(config: NetworkConfig) -> Any:
    if config.adaptive_input:
        return AdaptiveInput(config)
    embedding = nn.Embedding(config.vocabulary, config.input_width, config.pad_id if config.pad_id >= 0 else None)
    draw_embedding(embedding, config.pad_id)
    return embedding


def _projection(inputs: int, outputs: int) -> nn.Linear | None:
    if inputs == outputs:
        return None
    projection = nn.Linear(inputs, outputs, bias=False)
    nn.init.xavier_uniform_(projection.weight)
    return projection


def _output_projection(config: NetworkConfig, embedding: Any) -> nn.Linear:
    shared = config.share_decoder_input_output_embed
    words = config.vocabulary if shared else config.output_vocabulary or config.vocabulary
    projection = nn.Linear(config.output_width, words, bias=False)
    if shared:
        projection.weight = embedding.weight
    else:
        nn.init.normal_(projection.weight, std=config.output_width**-0.5)
    return projection


def _optionally(module: nn.Module | None, x: Tensor) -> Tensor:
    return x if module is None else module(x)


def _padding_before_tokens(padding: Tensor) -> Tensor:
    """How often that occurs. No token sees the padding after it, so fairseq's right-padded batches need no mask."""
    return (padding[:, :-1] & ~padding[:, 1:]).sum()
