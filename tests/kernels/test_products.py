"""Each route of a linear layer, against the product in float64."""

from copy import deepcopy

import pytest
import torch
from helpers import random_tokens, small_model
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from alibi_plugin.kernels import products
from alibi_plugin.kernels.native import library


@pytest.fixture
def onednn(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(products, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(products, "_LEAST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(products, "ROUND_TOKENS", 3)


@pytest.mark.parametrize("build", library.BUILDS)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 16, 1), (1, 768, 770), (3, 48, 67), (8, 272, 131)])
@torch.inference_mode()
def test_a_few_tokens_match_float64(monkeypatch, build, bias, tokens, inputs, outputs):
    monkeypatch.setattr(library, "BUILDS", {build: library.BUILDS[build]})
    layer, x = nn.Linear(inputs, outputs, bias), torch.randn(tokens, 2, inputs)[:, 1:]
    got = products.few_products(x, layer.weight, layer.bias)
    assert_close(got.double(), layer.double()(x.double()), atol=2e-6, rtol=0)


def test_a_step_of_generation_takes_the_kernel_unless_the_layer_was_changed(monkeypatch):
    layer, x = nn.Linear(256, 256), torch.randn(1, 1, 256)
    if not library.has_fast_products(layer.weight):
        pytest.skip("this processor has only the portable build")
    monkeypatch.setattr(products, "few_products", lambda *_: "kernel")
    hooked, replaced, subclass, halved = (deepcopy(layer) for _ in range(4))
    hooked.register_forward_hook(lambda module, inputs, out: 2 * out)
    replaced.forward = lambda x: x
    subclass.__class__ = type("Adapter", (nn.Linear,), {})
    assert products.project(layer, x).requires_grad
    with torch.inference_mode():
        assert products.project(layer, x) == "kernel"
        for changed, given in ((hooked, x), (replaced, x), (subclass, x), (halved.bfloat16(), x.bfloat16())):
            assert torch.equal(products.project(changed, given), changed(given))
        with pytest.raises(RuntimeError):
            products.project(layer, x[..., :128])


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(40, 24), (3, 14, 24)])
def test_onednn_matches_float64_to_the_second_derivative(onednn, bias, shape):
    def results(layer, x):
        leaves = [x.requires_grad_(), *layer.parameters()]
        out = products.project(layer, x[..., 1:, :])
        grads = torch.autograd.grad(out.square().sum() + out.sum(), leaves, create_graph=True)
        return out, *grads, *torch.autograd.grad(sum(each.square().mean() for each in grads), leaves)

    layer, x = nn.Linear(24, 50, bias), torch.randn(shape)
    got = results(layer, x.clone())
    assert "OneDnn" in str((got[0].grad_fn, got[0].grad_fn.next_functions))
    for ours, exact in zip(got, results(layer.double(), x.double()), strict=True):
        assert_close(ours.double(), exact, atol=1e-5 * exact.abs().max().item(), rtol=0)


def test_onednn_takes_few_shapes_and_leaves_the_output_editable_and_counted(onednn):
    layer = nn.Linear(24, 50)
    routes = {rows: products.project(layer, torch.ones(rows, 24)).grad_fn.name() for rows in range(9, 16)}
    assert [rows for rows, route in routes.items() if "OneDnn" in route] == [9, 12, 15]
    products.project(layer, torch.ones(3, 4, 24)).div_(2).sum().backward()
    assert_close(layer.bias.grad, torch.full((50,), 6.0))
    with FlopCounterMode(display=False) as counter:
        products.project(layer, torch.ones(12, 24))
    assert counter.get_total_flops() == 2 * 12 * 24 * 50


@pytest.mark.parametrize("flags", [{}, {"gated_ffn": True, "kv_heads": 2, "checkpoint_activations": True}])
def test_a_network_has_the_same_loss_and_gradients_through_onednn(onednn, monkeypatch, flags):
    network, tokens, outcomes = small_model(**flags).decoder, random_tokens(3, 21), []
    for prefers in (True, False):
        monkeypatch.setattr(products, "PREFERS_ONEDNN", prefers)
        loss = network.loss(tokens[:, :-1], tokens[:, 1:]) / 60
        with torch.inference_mode():
            log_probs = network.predict(tokens).log_probs()
        outcomes.append((loss, torch.autograd.grad(loss, list(network.parameters())), log_probs))
    assert_close(*outcomes, atol=1e-4, rtol=1e-4)
