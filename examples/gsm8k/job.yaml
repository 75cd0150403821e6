# GSM8K, with rows in verl's schema and a reward file of its own.
#   python -m tools.prepare_gsm8k train.jsonl examples/gsm8k/train.jsonl
#   yeto rl launch --node-inventory inventories/local.yaml --job examples/gsm8k/job.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: train.jsonl
reward: reward.py:compute_score
steps: 4
optimizer: {lr: 1.0e-5}
rollout: {prompts_per_step: 8, answers_per_prompt: 4, max_new_tokens: 96}
trainer: {micro_batch_tokens: 1024}
