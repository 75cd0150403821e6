# Qwen3-VL-30B-A3B on Geometry3K with a calculator, fully asynchronous.
#   python -m tools.prepare_geometry3k geometry3k/train examples/geometry3k/train.jsonl
#   yeto rl plan --node-inventory inventories/ascend.yaml --job examples/geometry3k/job.yaml
model: Qwen/Qwen3-VL-30B-A3B-Instruct
data: train.jsonl
reward: geometry3k
steps: 300
tools: {functions: "../calculator/tools.py:calculate"}  # beside images, tools need vLLM 0.32 or later
algorithm: {kl_weight: 0.01}
rollout:
  prompts_per_step: 64
  answers_per_prompt: 4
  max_prompt_tokens: 8192
  max_new_tokens: 32768
  staleness: 2
  max_age: 8
trainer: {sequence_parallel: 4}
release: {every: 4}
validation: {hold_out: 128, every: 20}
