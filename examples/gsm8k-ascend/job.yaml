# Qwen3-30B-A3B on GSM8K, all on Ascend. Prepare the data as in ../gsm8k/job.yaml.
#   yeto rl plan --node-inventory inventories/ascend.yaml --job examples/gsm8k-ascend/job.yaml
model: Qwen/Qwen3-30B-A3B
data: ../gsm8k/train.jsonl
reward: gsm8k
epochs: 2
prompts: {template_options: {enable_thinking: false}}
rollout: {prompts_per_step: 128, answers_per_prompt: 8, max_new_tokens: 1024}
trainer: {micro_batch_tokens: 8192}
validation: {hold_out: 256}
