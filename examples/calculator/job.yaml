# Sums with a calculator. This model rarely calls it: for real use, name one that was tuned for tools.
#   yeto rl launch --node-inventory inventories/local.yaml --job examples/calculator/job.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: ../../inventories/sums.jsonl
reward: exact_number
steps: 2
tools: {functions: "tools.py:calculate", max_turns: 2}
rollout: {prompts_per_step: 4, answers_per_prompt: 4, max_new_tokens: 64}
