import math

import pytest
import torch
import transformers

from tests.support.models import load_reference, reference_grid
from yeto.modeling.evaluation import evaluate
from yeto.quant.api import requant

TEXT = "what is 12 + 30? it is 42 " * 8


def test_kl_and_perplexity_agree_with_plain_transformers(tiny, tmp_path):
    requant(tiny("granitemoe"), tmp_path / "out")
    tokens = transformers.AutoTokenizer.from_pretrained(tiny("granitemoe"))(TEXT, return_tensors="pt").input_ids
    model = load_reference(tiny("granitemoe")).requires_grad_(False)
    exact = model(tokens, labels=tokens)
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            codes, scale = reference_grid(parameter, 4)
            parameter.copy_(codes * scale.float())
    rounded = model(tokens, labels=tokens)
    kl = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=each.logits[0, :-1]) for each in (exact, rounded))
    )

    found = evaluate(tiny("granitemoe"), tmp_path / "out", [TEXT], int8_activations=False)

    assert found.kl == pytest.approx(kl.mean().item(), rel=0.25)
    assert (found.source_perplexity, found.perplexity) == pytest.approx(
        (math.exp(exact.loss), math.exp(rounded.loss)), rel=0.01
    )
    assert evaluate(tiny("granitemoe"), tiny("granitemoe"), [TEXT]).kl == 0
