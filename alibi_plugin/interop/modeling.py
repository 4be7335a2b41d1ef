"""The network as a model of `transformers`, with the members of Llama's classes. Its logits are log-probabilities.

An export holds copies of this file and of those that it imports, so they may need only torch and transformers.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import can_return_tuple

from alibi_plugin.attention.backends.reference import attention_weights
from alibi_plugin.errors import UserError
from alibi_plugin.network import DecodingState, Layer, NetworkConfig, Prediction, SharedInputs, Transformer
from alibi_plugin.network.loss import log_softmax
from alibi_plugin.network.transformer import attach_layer_positions
from alibi_plugin.options import UNK
from alibi_plugin.positions import Position

_CACHE = "cache" if any(each.name == "cache" for each in fields(CausalLMOutputWithPast)) else "past_key_values"
_IGNORED = -100  # in labels
_MASKED = -1e4  # or less, in an additive mask

# With label smoothing, `Trainer` shifts the labels only for the classes in this table.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES["alibi_lm"] = "AlibiForCausalLM"


class AlibiConfig(PreTrainedConfig):
    """Its `network` has the fields of `NetworkConfig`. Settings under the library's own names override those."""

    model_type = "alibi_lm"
    keys_to_ignore_at_inference: ClassVar = [_CACHE]
    use_cache: bool = True

    def network_config(self) -> NetworkConfig:
        return replace(
            NetworkConfig(**self.network),
            vocabulary=self.vocab_size,
            decoder_layers=self.num_hidden_layers,
            decoder_embed_dim=self.hidden_size,
            decoder_ffn_embed_dim=self.intermediate_size,
            decoder_attention_heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            attention_dropout=self.attention_dropout,
        )


class AlibiCache(DecodingState):
    is_compileable = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, order: Tensor) -> None:
        self.reorder(order.cpu())  # which indexes layers on any device

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder(torch.arange(len(self._source_rows)).repeat_interleave(repeats))

    def crop(self, length: int) -> NoReturn:
        raise NotImplementedError("this model's cache can't go back; generate without an assistant")


class AlibiLayer(GradientCheckpointingLayer, Layer):
    """A learned bias table is an argument by itself, since reentrant checkpointing looks into no record."""

    def __call__(self, x: Tensor, shared: Any, cache: Any = None, last: int | None = None) -> Tensor:
        return super().__call__(x, shared, cache, last, shared.bias and shared.bias.table)

    def forward(self, x: Tensor, shared: Any, cache: Any = None, last: int | None = None, table: Any = None) -> Tensor:
        shared = shared if table is None else replace(shared, bias=replace(shared.bias, table=table))
        return super().forward(x, shared, cache, last)


class _MovableInputs(SharedInputs):
    def to(self, device: torch.device, **_: Any) -> SharedInputs:
        """`device_map` calls this on the arguments of each layer."""
        return _moved(self, device)


class ExportedNetwork(Transformer):
    """The network without its linear output layer, in parts that the library can checkpoint, place and offload."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        self.layers = nn.ModuleList(AlibiLayer(config, index) for index in range(self.num_layers))
        attach_layer_positions(self.embed_positions, (layer.self_attn for layer in self.layers))
        self._modules.pop("output_projection", None)
        # `device_map` fills devices in this order, and fetches a module's weights only while that module is called.
        self._modules = {"embed_positions": self.embed_positions, **self._modules}
        self.embed_positions.forward = _call

    def _begin(self, *args: Any, **kwargs: Any) -> tuple[Tensor, SharedInputs]:
        x, shared = self.embed_positions(super()._begin, *args, **kwargs)
        return x, _MovableInputs(**vars(shared))


class Layout(NamedTuple):
    """Where a batch has padding and packed examples."""

    real: Tensor  # (B, T): false at padding
    positions: Tensor  # (B, T): from 0 in each example
    is_packed: bool


@dataclass
class _BackboneOutput(BaseModelOutputWithPast):
    for_head: tuple[Prediction, Layout] | None = None


class AlibiPreTrainedModel(PreTrainedModel):
    config_class = AlibiConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar = ["AlibiLayer", "AdaptiveInput", "AdaptiveSoftmax", "Pointer"]
    _supports_sdpa = True
    _is_stateful = True

    def get_input_embeddings(self) -> nn.Module:
        return self.decoder.embed_tokens

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.decoder.embed_tokens = value

    def get_decoder(self) -> nn.Module:
        return self.base_model

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Module:
        if self.decoder.config.adaptive_input or self.decoder.adaptive_softmax is not None:
            raise UserError("this model's adaptive embeddings can't be resized; use the tokens that it has")
        return super().resize_token_embeddings(*args, **kwargs)


class AlibiModel(AlibiPreTrainedModel):
    def __init__(self, config: AlibiConfig) -> None:
        super().__init__(config)
        self.decoder = ExportedNetwork(config.network_config())
        first_names = {weight: name for name, weight in self.named_parameters()}
        every_name = self.named_parameters(remove_duplicate=False)
        self._tied_weights_keys = {name: first_names[each] for name, each in every_name if name != first_names[each]}
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: AlibiCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        past_key_values: AlibiCache | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        head_takes: int | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """`AlibiForCausalLM` says that its `head_takes` so many of the last positions, or 0 for all."""
        if head_takes is None and (self.decoder.pointer is not None or self.decoder.adaptive_softmax is not None):
            raise UserError(
                "with a pointer or an adaptive softmax, logits don't follow from the backbone and a linear layer, as "
                "TRL assumes; train with transformers' Trainer, and get features with output_hidden_states=True"
            )
        tokens = self._tokens(input_ids, inputs_embeds)
        state = past_key_values if cache is None else cache
        if not isinstance(state, AlibiCache | None):
            raise TypeError("this model takes only a cache that it has returned; pass none for the first tokens")
        pad_id = self.decoder.config.pad_id
        layout = _layout(tokens != pad_id, attention_mask, position_ids, state, self.decoder.embed_positions.absolute)
        state = self._state(state, use_cache, layout)
        hiddens: list[Tensor] | None = [] if self._wants("output_hidden_states", output_hidden_states) else None
        weights: list[Tensor] | None = [] if self._wants("output_attentions", output_attentions) else None
        prediction = self.decoder.predict(
            tokens.masked_fill(~layout.real, pad_id),
            state,
            last=head_takes if hiddens is None and weights is None else None,
            hiddens=hiddens,
            observer=None if weights is None else lambda call: weights.append(attention_weights(call).to(call.q.dtype)),
            embeddings=inputs_embeds,
            packed=layout.positions if layout.is_packed else None,
        )
        if weights and state:  # keys that the cache has dropped have no weight
            weights = [F.pad(each, (state.length - each.size(-1), 0)) for each in weights]
        outputs = {
            "last_hidden_state": prediction.features,
            _CACHE: state,
            "hidden_states": hiddens and (*hiddens[:-1], prediction.features),
            "attentions": weights and tuple(weights),
            "for_head": None if head_takes is None else (prediction, layout),
        }
        return _BackboneOutput(**outputs)  # type: ignore[arg-type]

    def _wants(self, setting: str, given: bool | None) -> bool:
        return getattr(self.config, setting) if given is None else given

    def _tokens(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        if input_ids is not None and inputs_embeds is None:
            return input_ids
        if input_ids is not None or inputs_embeds is None:
            raise UserError("pass exactly one of input_ids and inputs_embeds")
        if self.decoder.config.pointer or self.decoder.config.document_mask:
            raise UserError("this model's pointer or document mask reads the tokens; pass input_ids, not inputs_embeds")
        return torch.full(inputs_embeds.shape[:2], UNK, device=inputs_embeds.device)

    def _state(self, given: AlibiCache | None, use_cache: bool | None, layout: Layout) -> AlibiCache | None:
        """A new cache is made by default, except in a training step."""
        method = self.decoder.embed_positions
        trains = self.training and torch.is_grad_enabled()
        recomputes = trains and any(layer.gradient_checkpointing for layer in self.decoder.layers)
        if layout.is_packed and method.absolute and type(method).rotate is not Position.rotate:
            raise UserError("this model's rotation can't start again within a row; pad the examples instead of packing")
        if layout.is_packed or recomputes:
            if given is not None or (use_cache and layout.is_packed):
                raise UserError(
                    "a KV cache goes with neither packed examples nor gradient checkpointing; drop the cache"
                )
            return None
        if given is None and (self.config.use_cache and not trains if use_cache is None else use_cache):
            return AlibiCache(self.decoder.num_layers, len(layout.real))
        return given


class AlibiForCausalLM(AlibiPreTrainedModel, GenerationMixin):
    def __init__(self, config: AlibiConfig) -> None:
        super().__init__(config)
        self.model = AlibiModel(config)
        self.vocab_size = config.vocab_size
        if self.decoder.adaptive_softmax is None:
            self.lm_head = nn.Linear(self.decoder.config.output_width, config.vocab_size, bias=False)
            self._tied_weights_keys = {"lm_head.weight": "model.decoder.embed_tokens.weight"}
        self.post_init()

    @property
    def decoder(self) -> ExportedNetwork:
        return self.model.decoder

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: AlibiCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        past_key_values: AlibiCache | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=past_key_values if cache is None else cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            head_takes=logits_to_keep if isinstance(logits_to_keep, int) else 0,
            return_dict=True,
            **kwargs,
        )
        prediction, layout = outputs.for_head
        logits = self._log_probs(prediction)[:, kept]
        if (target := kwargs.get("shift_labels")) is None and labels is not None:
            target = F.pad(labels[:, 1:], (0, 1), value=_IGNORED)
        count = kwargs.get("num_items_in_batch")
        loss = None if target is None else self._loss(logits, target, _has_target(layout)[:, kept], count)
        extras = {name: outputs.get(name) for name in (_CACHE, "hidden_states", "attentions")}
        return CausalLMOutputWithPast(loss=loss, logits=logits, **extras)

    def _log_probs(self, prediction: Prediction) -> Tensor:
        if self.decoder.adaptive_softmax is None:
            log_probs = log_softmax(self.lm_head(prediction.features))
        else:
            log_probs = prediction.softmax(prediction.features)
        device = prediction.copy_attentions[0].keys.device if prediction.copy_attentions else log_probs.device
        return replace(prediction, softmax=lambda features: log_probs.to(device)).log_probs()

    def _loss(self, logits: Tensor, target: Tensor, has_target: Tensor, count: Tensor | int | None) -> Tensor:
        scored = target.masked_fill(~has_target.to(target.device), _IGNORED)
        if count is not None:  # `Trainer` has also counted the labels that are dropped here
            count = count * (scored != _IGNORED).sum().clamp(min=1) / (target != _IGNORED).sum().clamp(min=1)
        return self.loss_function(
            logits=logits, labels=None, vocab_size=logits.size(-1), num_items_in_batch=count, shift_labels=scored
        )

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False


def _layout(
    is_token: Tensor, mask: Tensor | None, position_ids: Tensor | None, state: DecodingState | None, absolute: bool
) -> Layout:
    """Of (B, T) inputs after those in `state`. `absolute` positions can't be shifted.

    Our attention is causal and takes distances from the tokens' order, so whatever says more than that is refused.
    """
    past = state.length if state else 0
    columns = torch.arange(past, past + is_token.size(1), device=is_token.device)
    if mask is not None and mask.dim() == 4:
        visible, starts = _read_4d_mask(mask.expand(len(is_token), -1, -1, -1), is_token, past)
    else:
        visible = _read_2d_mask(torch.ones_like(is_token) if mask is None else mask, is_token.size(1), past)
        starts = torch.zeros_like(is_token) if position_ids is None else position_ids == 0
    _check_padding(visible, state)
    real = visible[:, past:] & is_token
    counted = (visible.cumsum(1)[:, past:] - 1).clamp(min=0)
    starts = starts & real & (counted > 0)
    positions = counted.minimum(columns - _latest(starts, columns))
    numberings = [positions] if absolute else [positions, columns]
    if position_ids is not None and not any(((position_ids == each) | ~real).all() for each in numberings):
        raise UserError("this model can't shift, stretch or skip positions; count each example's tokens from 0")
    return Layout(real, positions, bool(starts.any()))


def _read_2d_mask(mask: Tensor, time: int, past: int) -> Tensor:
    """(B, S), true at the keys that may be seen."""
    if mask.dim() != 2 or mask.size(1) not in (time, past + time):
        raise UserError(f"attention_mask must have the shape (batch, {past + time}) here, not {tuple(mask.shape)}")
    return F.pad(mask.bool(), (past + time - mask.size(1), 0), value=True)


def _read_4d_mask(mask: Tensor, is_token: Tensor, past: int) -> tuple[Tensor, Tensor]:
    """The same from a (B, heads, T, S) mask, and (B, T) that are true at the tokens that see no earlier one."""
    allowed, hidden = (mask == 0, mask <= _MASKED) if mask.is_floating_point() else (mask != 0, mask == 0)
    keys = torch.arange(past + is_token.size(1), device=mask.device)
    queries = keys[past:]
    if mask.shape[2:] != (len(queries), len(keys)):
        raise UserError(f"attention_mask must end in {(len(queries), len(keys))} here, not {tuple(mask.shape[2:])}")
    real = is_token & allowed[:, 0].diagonal(past, 1, 2)
    visible = torch.cat([allowed[:, 0, -1, :past], real], dim=1)
    starts = real & (allowed[:, 0].byte().argmax(2) == queries)
    causal = visible[:, None] & (keys <= queries[:, None]) & (keys >= _latest(starts, queries)[..., None])
    if not (torch.where(causal[:, None], allowed, hidden) | ~real[:, None, :, None]).all():
        raise UserError("this model's mask can hide only padding, later tokens and other examples; pass a 2-D mask")
    return visible, starts


def _check_padding(visible: Tensor, state: DecodingState | None) -> None:
    if ((visible & ~F.pad(visible, (1, -1))).sum(1) > 1).any():
        raise UserError("padding between tokens would count as distance; pad at the ends, and on the left to generate")
    if state and state.length:
        hidden = ~visible[:, : state.length]
        if (hidden if state.padding is None else hidden & ~state.padding.to(hidden.device)).any():
            raise UserError("attention_mask hides tokens that the KV cache has already read; start a new cache")


def _latest(starts: Tensor, columns: Tensor) -> Tensor:
    """(B, T): the column of the last start up to each token, or 0."""
    return torch.where(starts, columns, 0).cummax(1).values


def _has_target(layout: Layout) -> Tensor:
    """(B, T): padding predicts nothing, and neither padding nor an example's first token is predicted."""
    continues = layout.real & (layout.positions > 0)
    return layout.real & F.pad(continues[:, 1:], (0, 1), value=True)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.to(device)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{name: _moved(each, device) for name, each in vars(value).items()})
    return value


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
