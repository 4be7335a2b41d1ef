"""Our network behind fairseq's interface for decoders."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from fairseq.data import Dictionary
from fairseq.models import FairseqIncrementalDecoder
from torch import Tensor

from alibi_plugin.errors import UserError
from alibi_plugin.kernels.products import project
from alibi_plugin.network import DecodingState, Layer, NetworkConfig, Prediction, SelfAttention, Transformer
from alibi_plugin.network.adaptive import AdaptiveSoftmax
from alibi_plugin.network.config import DECLARATIONS
from alibi_plugin.network.dropout import Dropout
from alibi_plugin.network.loss import log_softmax
from alibi_plugin.network.upstream_weights import network_weights, predates_final_norm
from alibi_plugin.options import MAX_LENGTH

# What --retain-dropout-modules calls the owners of dropout.
DROPOUT_OWNERS = {
    "TransformerDecoder": Transformer,
    "TransformerDecoderLayerBase": Layer,
    "MultiheadAttention": SelfAttention,
    "AdaptiveSoftmax": AdaptiveSoftmax,
}


class AlibiDecoder(Transformer, FairseqIncrementalDecoder):
    onnx_trace = False

    def __init__(self, config: NetworkConfig, dictionary: Dictionary) -> None:
        super().__init__(config)
        FairseqIncrementalDecoder.init_incremental_state(self)
        self.dictionary, self.padding_idx = dictionary, config.pad_id
        self._state_key = f"{self._incremental_state_id}.state"  # an ensemble's models may share one dict
        self._training_limit = config.max_target_positions
        self._own_weights: list[str] = []  # patterns
        # Upstream transformer_lm expects these buffers, so with them weights move both ways.
        self.register_buffer("version", torch.tensor([3.0]))
        if config.adaptive_input:
            self.embed_tokens.register_buffer("_float_tensor", torch.zeros(1))
        if self.adaptive_softmax is not None:
            self.adaptive_softmax.register_buffer("version", torch.tensor([1]))
            if config.tie_adaptive_weights:
                self.adaptive_softmax.head.register_buffer("_float_tensor", torch.zeros(1))

    def forward(  # type: ignore[override]
        self,
        prev_output_tokens: Tensor,
        encoder_out: None = None,
        incremental_state: dict[str, Any] | None = None,
        features_only: bool = False,
        src_lengths: Tensor | None = None,
        return_all_hiddens: bool = False,
        target: Tensor | None = None,
    ) -> Any:
        """Logits and extras, or the summed loss of a `target`. With a pointer the logits are log-probabilities."""
        if target is not None:
            return super().forward(self.as_window(prev_output_tokens), target=target)
        prediction, extra = self._predict(prev_output_tokens, incremental_state, return_all_hiddens)
        if features_only:
            return prediction.features, extra
        return prediction.log_probs() if prediction.copy_attentions else self.output_layer(prediction.features), extra

    def extract_features(
        self,
        prev_output_tokens: Tensor,
        encoder_out: None = None,
        incremental_state: dict[str, Any] | None = None,
        return_all_hiddens: bool = False,
    ) -> tuple[Tensor, dict[str, Any]]:
        prediction, extra = self._predict(prev_output_tokens, incremental_state, return_all_hiddens)
        return prediction.features, extra

    def _predict(
        self, tokens: Tensor, incremental_state: dict[str, Any] | None, return_all_hiddens: bool
    ) -> tuple[Prediction, dict[str, Any]]:
        state = None
        if incremental_state is not None:
            if (state := incremental_state.get(self._state_key)) is None:
                state = incremental_state[self._state_key] = DecodingState(self.num_layers, len(tokens))
            # fairseq passes the whole sequence at each step.
            tokens = tokens[:, min(state.length, tokens.size(1) - 1) :]
        hiddens: list[Tensor] = []
        prediction = self.predict(tokens, state, hiddens=hiddens if return_all_hiddens else None)
        return prediction, {"attn": [None], "inner_states": [hidden.transpose(0, 1) for hidden in hiddens]}

    def output_layer(self, features: Tensor) -> Tensor:
        """Logits. An adaptive softmax has none, and leaves its features to `get_normalized_probs`."""
        if self.copy_heads:
            raise UserError("a pointer or neural cache needs the tokens too; call the model on the tokens")
        return project(self.output_projection, features) if self.adaptive_softmax is None else features

    def get_normalized_probs(self, net_output: Any, log_probs: bool, sample: Any = None) -> Tensor:
        are_logits = self.adaptive_softmax is None or self.copy_heads
        normalised = log_softmax(net_output[0]) if are_logits else self._softmax(net_output[0])
        return normalised if log_probs else normalised.exp()

    def reorder_incremental_state(self, incremental_state: dict[str, Any], new_order: Tensor) -> None:
        if state := incremental_state.get(self._state_key):
            state.reorder(new_order)

    def max_positions(self) -> int:
        return self.embed_positions.max_length or self._training_limit or MAX_LENGTH

    def make_generation_fast_(
        self, retain_dropout: bool = False, retain_dropout_modules: list[str] | str | None = None, **_: Any
    ) -> None:
        """fairseq calls this before any inference, which --max-target-positions should not limit."""
        self._training_limit = None
        if isinstance(retain_dropout_modules, str):  # as it comes from a command line
            retain_dropout_modules = re.findall(r"\w+", retain_dropout_modules)
        names = (retain_dropout_modules or DROPOUT_OWNERS) if retain_dropout else ()
        if unknown := set(names) - set(DROPOUT_OWNERS):
            raise UserError(f"--retain-dropout-modules has no {min(unknown)}; choose from {', '.join(DROPOUT_OWNERS)}")
        owners = tuple(DROPOUT_OWNERS[name] for name in names)
        for child in (child for module in self.modules() if isinstance(module, owners) for child in module.children()):
            if isinstance(child, Dropout):
                child.always = True

    @contextmanager
    def keeping_own_weights(self, changed: Collection[str]) -> Iterator[None]:
        """For loading a checkpoint whose `changed` settings differ. What belongs to those is not taken from it."""
        switched_off = [name for name in changed if name in DECLARATIONS and not getattr(self.config, name)]
        patterns = [DECLARATIONS[name].renews for name in changed if name in DECLARATIONS]
        self._own_weights = list(filter(None, patterns + [DECLARATIONS[name].adds for name in switched_off]))
        try:
            yield
        finally:
            self._own_weights = []

    def upgrade_state_dict_named(self, state_dict: dict[str, Tensor], name: str) -> dict[str, Tensor]:
        prefix = f"{name}."
        saved = {key.removeprefix(prefix): state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
        if predates_final_norm(saved):
            self.layer_norm = None
        own = self.state_dict()
        weights = network_weights(saved, own)
        for pattern in self._own_weights:
            weights = {key: value for key, value in weights.items() if not re.search(pattern, key)}
            weights |= {key: value for key, value in own.items() if re.search(pattern, key)}
        bookkeeping = {key: value for key, value in own.items() if key.endswith(("version", "_float_tensor"))}
        if predates_final_norm(saved):
            bookkeeping["version"] = torch.ones(1)
        state_dict.update({prefix + key: value for key, value in (bookkeeping | weights).items()})
        return state_dict
