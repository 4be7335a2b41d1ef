"""The network with its loss is one graph, and a training step seldom makes the host wait."""

import pytest
import torch
from helpers import METHODS, random_tokens
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from alibi_plugin.network import NetworkConfig, Transformer
from alibi_plugin.options import EOS, PAD

ADAPTIVE = {"adaptive_input": True, "adaptive_input_cutoff": "16,40", "adaptive_softmax_cutoff": "16,40"}
VARIANTS = {name: {"position": name} for name in METHODS} | {
    "pointer": {"pointer": True},
    "adaptive": ADAPTIVE,
    "adaptive pointer": ADAPTIVE | {"pointer": True},
    "switches": {"key_shift": True, "scalable_softmax": True, "document_mask": True, "alibi_trainable_slopes": True},
}


def network_and_batch(**settings):
    torch.manual_seed(0)
    sizes = {"decoder_layers": 1, "decoder_embed_dim": 32, "decoder_ffn_embed_dim": 32, "decoder_attention_heads": 2}
    tokens, target = random_tokens(3, 12), random_tokens(3, 12, seed=1)
    tokens[0, :3] = target[0, :3] = tokens[1, -4:] = target[1, -4:] = PAD
    tokens[2, 5:7] = EOS
    return Transformer(NetworkConfig(60, **sizes | {"dropout": 0.0} | settings)), tokens, target


def gradients(network, loss):
    return torch.autograd.grad(loss, list(network.parameters()))


def assert_compiles(settings, **options):
    torch.compiler.reset()
    network, tokens, target = network_and_batch(**settings)
    loss = torch.compile(network, fullgraph=True, **options)(tokens, target=target)
    # From all the log-probabilities, with none of the fused loss's code.
    expected = -network(tokens).gather(2, target[..., None])[..., 0][target != PAD].sum()
    assert_close(loss, expected)
    assert_close(gradients(network, loss), gradients(network, expected), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_the_loss_compiles_as_one_graph(name):
    assert_compiles(VARIANTS[name], backend="aot_eager")


@pytest.mark.slow
def test_the_default_compiler_takes_it_too():
    assert_compiles({"position": "rotary", "pointer": True})


@pytest.mark.slow
def test_dropout_compiles():
    network, tokens, target = network_and_batch(dropout=0.3, attention_dropout=0.3)
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
    assert compiled(tokens, target=target) != compiled(tokens, target=target)


def test_the_loss_calls_the_module_so_that_its_hooks_run():
    network, tokens, target = network_and_batch()
    network.register_forward_hook(lambda module, inputs, loss: 2 * loss)
    assert_close(network.loss(tokens, target), 2 * network.predict(tokens).loss(target))


class Waits(TorchDispatchMode):
    """Lists the operations that need a tensor's values on the host."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        name = operation.overloadpacket.__name__
        by_mask = name.startswith("index") and any(each.dtype == torch.bool for each in indices(arguments[1]))
        if by_mask or name in ("_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "unique"):
            self.found.append(name)
        return operation(*arguments, **keywords or {})


def indices(given):
    return [each for each in given if each is not None] if isinstance(given, list | tuple) else []


@pytest.mark.parametrize("name", VARIANTS)
def test_a_training_step_waits_at_most_once(name, monkeypatch):
    """A CPU's tensors are made to pass for a GPU's, whose values are not free to read."""
    network, tokens, target = network_and_batch(**VARIANTS[name])
    expected = network.loss(tokens, target)
    for module in ("network.prediction", "network.adaptive", "attention.bias", "kernels.native.output_layer"):
        monkeypatch.setattr(f"alibi_plugin.{module}.is_free_to_read", lambda x: False)
    waits, tolist = Waits(), torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: waits.found.append("tolist") or tolist(x))
    with waits:
        loss = network.loss(tokens, target)
        found = gradients(network, loss)
    assert len(waits.found) <= 1, waits.found
    assert_close((loss, found), (expected, gradients(network, expected)), atol=1e-4, rtol=1e-4)
