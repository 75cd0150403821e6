"""The bytes that a micro-batch's forward pass keeps for its backward pass, from the model's config."""

from typing import Any

from yeto.config.job import Job
from yeto.exchange.parameter_shapes import LOGIT_CHUNK
from yeto.families import family_of, is_packable
from yeto.quant.checkpoint import text_config


class Activations:
    """For the fullest micro-batch that the job allows. Terms count computed values, and FP32 ones double."""

    def __init__(self, config: dict[str, Any], job: Job, value_bytes: int = 2) -> None:
        self._bytes = value_bytes
        self._text = text_config(config)
        rollout = job.rollout
        settings = job.trainer
        self.length = rollout.max_prompt_tokens + rollout.max_new_tokens
        step = rollout.prompts_per_step * (
            rollout.max_prompt_tokens + rollout.answers_per_prompt * rollout.max_new_tokens
        )
        packed = min(settings.micro_batch_tokens, step // settings.mini_batches) if is_packable(config) else 0
        self.tokens = max(packed, -(-self.length // settings.sequence_parallel))
        self._scored = min(self.tokens, rollout.prompts_per_step * rollout.answers_per_prompt * rollout.max_new_tokens)
        self.hidden = self._number("hidden_size")
        self.heads = self._number("num_attention_heads")
        self._streams = self._number("hc_mult") or 1

    def _number(self, *names: str) -> int:
        return next(
            (self._text[name] for name in names if isinstance(self._text.get(name), int) and self._text[name]), 0
        )

    def layer(self, number: int, has_experts: bool) -> int:
        norms = 2 * self.hidden * (4 * self._streams + 5 * (self._streams > 1) * self._streams)
        width = self._number("moe_intermediate_size", "intermediate_size")
        shared = self._number("shared_expert_intermediate_size") or self._number("n_shared_experts") * width
        if has_experts:
            feed_forward = (
                self._number("num_experts_per_tok") * (3 * self.hidden + 4 * width) + 4 * shared + 2 * self.hidden
            )
        else:
            feed_forward = 4 * self._number("intermediate_size") + self.hidden
        kinds = self._text.get("layer_types") or ()
        is_linear = number < len(kinds) and kinds[number] == "linear_attention"
        attention = self._linear_attention() if is_linear else self._attention()
        return self._bytes * self.tokens * (norms + feed_forward + attention)

    def _attention(self) -> int:
        size = self._number("v_head_dim", "head_dim") or self.hidden // self.heads
        normed = (
            3 * size * (self.heads + self._number("num_key_value_heads")) * family_of(self._text).norms_queries_and_keys
        )
        return 6 * self.heads * size + normed

    def _linear_attention(self) -> int:
        """transformers' own kernel keeps a few FP32 tensors of 64 values for each channel."""
        settings = self._text.get("linear_attn_config") or {}
        channels = settings.get("num_heads", self.heads) * settings.get("head_dim", self.hidden // self.heads)
        return int(channels * (2 * 64 * 4 + 40) if settings else channels * 60)

    @property
    def layer_input(self) -> int:
        return self._bytes * self.tokens * self.hidden * self._streams

    @property
    def logits(self) -> int:
        """A chunk, its gradient, and two FP32 copies on a card."""
        return 12 * min(self._scored, LOGIT_CHUNK) * self._number("vocab_size")

    @property
    def dense_sparse_attention(self) -> int:
        """transformers computes sparse attention densely: each indexer head's scores in FP32, a table and a mask."""
        if not self._number("index_topk"):
            return 0
        pooled = self.length // (self._number("index_kpool") or 1)
        return self.length * (2 * 4 * self._number("index_n_heads") * pooled + (4 + 2) * self.length)
