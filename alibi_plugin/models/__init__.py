"""The fairseq adapter: flags, architectures and the criterion. Importing this registers them with fairseq."""

from alibi_plugin.models.architectures import ARCHITECTURES
from alibi_plugin.models.config import AlibiConfig
from alibi_plugin.models.criterion import FusedCrossEntropy
from alibi_plugin.models.model import AlibiLanguageModel
from alibi_plugin.network import DecodingState

__all__ = ["ARCHITECTURES", "AlibiConfig", "AlibiLanguageModel", "DecodingState", "FusedCrossEntropy"]
