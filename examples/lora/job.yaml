# The quick start with LoRA, which wants about ten times the learning rate.
#   yeto rl launch --node-inventory inventories/local.yaml --job examples/lora/job.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: ../../inventories/sums.jsonl
reward: exact_number
lora: {rank: 16, alpha: 32}
steps: 20
optimizer: {lr: 4.0e-4, schedule: linear, weight_decay: 0}
rollout: {prompts_per_step: 8, answers_per_prompt: 8, max_new_tokens: 10, staleness: 0.125}
