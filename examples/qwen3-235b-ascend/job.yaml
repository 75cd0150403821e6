# Qwen3-235B-A22B in pipeline stages, with MindSpeed on Ascend. Prepare the data as in ../gsm8k/job.yaml.
#   yeto rl plan --node-inventory examples/qwen3-235b-ascend/nodes.yaml --rehearse
model: /models/Qwen3-235B-A22B  # on the trainer's nodes; the folder of that name here has its sizes, for the plan
data: ../gsm8k/train.jsonl
reward: gsm8k
steps: 100
rollout: {prompts_per_step: 64, answers_per_prompt: 8, max_prompt_tokens: 2048, max_new_tokens: 32768, max_age: 8}
trainer: {backend: megatron}  # the plan chooses the stages
checkpoint: {store: /checkpoints, every: 20, grace_s: 1800}  # 2.8 TB each, so on a shared mount
