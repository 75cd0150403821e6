# Qwen3-30B-A3B on one NVIDIA node. The optimizer's state does not fit the trainer's cards, so `plan` offloads it.
#   yeto rl plan --node-inventory inventories/nvidia-split.yaml --job examples/nvidia-split/job.yaml
model: Qwen/Qwen3-30B-A3B
data: ../gsm8k/train.jsonl
reward: gsm8k
steps: 200
prompts: {template_options: {enable_thinking: false}}
algorithm: {name: dapo, overlong_buffer: 256}
rollout: {prompts_per_step: 32, answers_per_prompt: 8, max_new_tokens: 1024}
trainer: {micro_batch_tokens: 8192}
