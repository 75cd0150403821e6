# Distils a run that has learned the sums into the base model. Make that teacher first.
#   yeto rl launch --node-inventory inventories/one-card.yaml --run sums
#   yeto rl launch --node-inventory inventories/one-card.yaml --job examples/distill/job.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher: sums
data: ../../inventories/sums.jsonl
reward: exact_number
algorithm: {name: distill, reward_weight: 0}  # the reward is only watched
steps: 14
optimizer: {lr: 4.0e-5, schedule: linear, weight_decay: 0}
rollout: {prompts_per_step: 8, answers_per_prompt: 8, max_new_tokens: 10, staleness: 0}
