# The quick start's job. Most of what it teaches is to answer within ten tokens, not arithmetic.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: sums.jsonl
reward: exact_number
steps: 20
optimizer: {lr: 4.0e-5, schedule: linear, weight_decay: 0}
checkpoint: {every: 5}  # a killed trainer replays the steps since the last one
rollout:
  prompts_per_step: 8
  answers_per_prompt: 8
  max_new_tokens: 10
  staleness: 0.125  # this learning rate moves the policy so fast that only one prompt in eight may be a step old
