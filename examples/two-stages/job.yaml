# The quick start in two pipeline stages, on a CPU. It needs the `megatron` extra.
#   yeto rl launch --node-inventory examples/two-stages/local.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: ../../inventories/sums.jsonl
reward: exact_number
steps: 20
optimizer: {lr: 4.0e-5, schedule: linear, weight_decay: 0}
rollout: {prompts_per_step: 8, answers_per_prompt: 8, max_new_tokens: 10, staleness: 0.125}
trainer:
  backend: megatron
  pipeline_parallel: 2
  micro_batch_tokens: 160  # several passes a step, so that both stages work at once
