# GLM-5.3-Flash, with PPU trainers and W4A8 Ascend samplers. Prepare the data as in ../gsm8k/job.yaml.
#   yeto rl plan --node-inventory inventories/ppu-ascend.yaml --job examples/glm-5.3-flash/job.yaml
model: /models/GLM-5.3-Flash
data: ../gsm8k/train.jsonl
reward: gsm8k
steps: 100
# transformers' plain kernel for linear attention takes 4 MiB a token, which is what limits the length.
rollout: {prompts_per_step: 64, answers_per_prompt: 8, max_prompt_tokens: 256, max_new_tokens: 1024, max_age: 8}
trainer: {reduce_dtype: bf16}  # one gathered layer is 15 GB, and its gradient in FP32 would not fit beside it
checkpoint: {store: /checkpoints, every: 20, grace_s: 1800}  # 3.8 TB each, so on a shared mount
