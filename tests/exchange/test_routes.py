import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from tests.support.runs import an_answer
from yeto.exchange.routes import FREE, Routes
from yeto.exchange.samples import Answer


def random_routes(seed, tokens, layers, experts, per_token):
    return np.random.default_rng(seed).random((tokens, layers, experts)).argsort(-1)[..., :per_token].astype(np.uint16)


@given(
    st.integers(0, 999), st.integers(0, 40), st.integers(1, 5), st.sampled_from([8, 256, 288, 2000]), st.integers(1, 8)
)
def test_routes_keep_each_tokens_experts(seed, tokens, layers, experts, per_token):
    chosen = random_routes(seed, tokens, layers, experts, per_token)
    stored = Routes.model_validate_json(Routes.of(chosen).model_dump_json())
    assert np.array_equal(stored.experts(), np.sort(chosen, -1))
    assert stored.highest == chosen.max(initial=0)


def test_glms_routes_take_half_of_what_vllm_sends_and_its_dense_layers_route_freely():
    chosen = random_routes(0, 500, 45, 288, 8)
    chosen[:, :3] = 0
    routes = Routes.of(chosen)
    assert len(routes.data) < 0.53 * chosen.nbytes
    assert (routes.experts()[:, :3] == FREE).all()
    assert (routes.experts()[:, 3:] != FREE).all()


def test_an_answer_cannot_have_a_route_for_its_last_token():
    fields = an_answer([1, 2, 3], 0).model_dump()
    with pytest.raises(ValidationError, match="more rows"):
        Answer.model_validate(fields | {"routes": Routes.of(random_routes(0, 3, 1, 4, 2))})
