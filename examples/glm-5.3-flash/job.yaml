# GLM-5.3-Flash, with 256 PPUs as the trainer and W4A8 Ascend samplers. Prepare the data as in ../gsm8k/job.yaml.
#   yeto rl plan --node-inventory inventories/ppu-ascend.yaml --job examples/glm-5.3-flash/job.yaml --rehearse
model: /models/GLM-5.3-Flash  # on the trainer's nodes; the folder of that name here has its sizes, for the plan
data: ../gsm8k/train.jsonl
reward: gsm8k
steps: 100
rollout: {prompts_per_step: 64, answers_per_prompt: 8, max_prompt_tokens: 2048, max_new_tokens: 32768, max_age: 8}
checkpoint: {store: /checkpoints, every: 20, grace_s: 1800}  # 3.8 TB each, so on a shared mount
