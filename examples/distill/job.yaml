# Distils the run that examples/sft makes into the base model. Launch that first. Its learning is not yet stable.
#   yeto rl launch --node-inventory inventories/local.yaml --job examples/distill/job.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher: warm
data: ../../inventories/sums.jsonl
reward: exact_number
algorithm: {name: distill, reward_weight: 0}  # the reward is only watched
steps: 20
optimizer: {lr: 1.0e-4, schedule: linear, weight_decay: 0}
rollout: {prompts_per_step: 32, answers_per_prompt: 1, max_new_tokens: 10, staleness: 0}
