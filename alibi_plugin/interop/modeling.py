"""The network as a model of `transformers`. Its logits are log-probabilities."""

from dataclasses import fields
from typing import Any, NoReturn

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from alibi_plugin.network import DecodingState, NetworkConfig, Transformer
from alibi_plugin.options import PAD

_CACHE = "cache" if any(each.name == "cache" for each in fields(CausalLMOutputWithPast)) else "past_key_values"
_IGNORED = -100  # in labels


class AlibiConfig(PreTrainedConfig):
    """Its `network` has the fields of `NetworkConfig`."""

    model_type = "alibi_lm"


class AlibiCache(DecodingState):
    is_compileable = False

    def get_seq_length(self, layer: int = 0) -> int:
        return self.length

    def reorder_cache(self, order: Tensor) -> None:
        self.reorder(order)

    def crop(self, length: int) -> NoReturn:
        raise NotImplementedError("this model's cache can't go back; generate without an assistant")


class AlibiForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = AlibiConfig
    base_model_prefix = "decoder"
    _is_stateful = True

    def __init__(self, config: AlibiConfig) -> None:
        super().__init__(config)
        self.decoder = Transformer(NetworkConfig(**config.network))
        first_names = {weight: name for name, weight in self.named_parameters()}
        every_name = self.named_parameters(remove_duplicate=False)
        self._tied_weights_keys = {name: first_names[each] for name, each in every_name if name != first_names[each]}
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: AlibiCache | None = None,
        past_key_values: AlibiCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        output_hidden_states: bool | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **others: Any,
    ) -> CausalLMOutputWithPast:
        """Positions follow from the mask. A cache is made only if `use_cache` asks for one."""
        if attention_mask is not None:
            input_ids = input_ids.masked_fill(attention_mask[:, -input_ids.size(1) :] == 0, PAD)
        _refuse_packing(input_ids, others.get("position_ids"))
        state = self._state(past_key_values if cache is None else cache, use_cache, len(input_ids))
        hiddens: list[Tensor] | None = [] if output_hidden_states else None
        last = None if labels is not None or output_hidden_states else logits_to_keep
        logits = self.decoder.predict(input_ids, state, last, hiddens).log_probs()
        loss = None if labels is None else _mean_loss(logits, labels, input_ids, num_items_in_batch)
        extras = {_CACHE: state, "hidden_states": hiddens and tuple(hiddens)}
        return CausalLMOutputWithPast(loss=loss, logits=logits[:, -logits_to_keep:], **extras)

    def get_input_embeddings(self) -> nn.Module:
        return self.decoder.embed_tokens

    def _state(self, given: Any, wanted: bool | None, batch: int) -> AlibiCache | None:
        if given is None:
            return AlibiCache(self.decoder.num_layers, batch) if wanted else None
        if not isinstance(given, AlibiCache):
            raise TypeError("this model takes only a cache that it has returned; pass use_cache=True for the first")
        return given

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _init_weights(self, module: nn.Module) -> None:
        """The network draws its own."""


def _refuse_packing(inputs: Tensor, positions: Tensor | None) -> None:
    if positions is not None and ((positions.diff() < 1) & (inputs[:, :-1] != PAD) & (inputs[:, 1:] != PAD)).any():
        raise ValueError("this model ignores position_ids, so packed examples would see each other; pad them instead")


def _mean_loss(log_probs: Tensor, labels: Tensor, inputs: Tensor, count: Tensor | int | None) -> Tensor:
    """Padding is not predicted, and predicts nothing."""
    target = labels[:, 1:].masked_fill((inputs[:, :-1] == PAD) | (inputs[:, 1:] == PAD), _IGNORED)
    total = F.nll_loss(log_probs[:, :-1].flatten(0, 1), target.flatten(), ignore_index=_IGNORED, reduction="sum")
    return total / ((target != _IGNORED).sum() if count is None else count)
