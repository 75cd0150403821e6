# The quick start with a loss and an advantage from the file beside this one.
#   yeto rl launch --node-inventory inventories/local.yaml --job examples/own-loss/job.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: ../../inventories/sums.jsonl
reward: exact_number
algorithm: {loss: algorithm.py:clipped_loss, advantage: algorithm.py:above_the_median}
steps: 20
optimizer: {lr: 4.0e-5, schedule: linear, weight_decay: 0}
rollout: {prompts_per_step: 8, answers_per_prompt: 8, max_new_tokens: 10, staleness: 0.125}
