import math

import pytest
import torch
import transformers

from tests.support.models import load_reference, reference_grid, rewrite
from yeto.modeling.evaluation import evaluate
from yeto.quant.api import requant

TEXT = "what is 12 + 30? it is 42 " * 8


def with_large_experts(tensors):
    """Then rounding the experts moves the predictions."""
    return {name: 8 * tensor if "moe" in name or "norm" in name else tensor for name, tensor in tensors.items()}


def test_kl_and_perplexity_agree_with_plain_transformers(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("YETO_CPU_BF16", "0")
    source = rewrite(tiny("granitemoe"), tmp_path / "source", with_large_experts)
    requant(source, tmp_path / "out")
    tokens = transformers.AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt").input_ids
    model = load_reference(source).requires_grad_(False)
    exact = model(tokens, labels=tokens)
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            codes, scale = reference_grid(parameter, 4)
            parameter.copy_(codes * scale.float())
    rounded = model(tokens, labels=tokens)
    kl = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=each.logits[0, :-1]) for each in (exact, rounded))
    )

    found = evaluate(source, tmp_path / "out", [TEXT], int8_activations=False)

    assert abs(exact.loss - rounded.loss) > 0.008  # so the two perplexities cannot pass for each other
    assert found.kl == pytest.approx(kl.mean().item(), rel=0.005)
    assert (found.source_perplexity, found.perplexity) == pytest.approx(
        (math.exp(exact.loss), math.exp(rounded.loss)), rel=0.002
    )
    assert evaluate(source, source, [TEXT]).kl == 0
