# A game of three turns, which the model learns on a CPU in about ten minutes.
#   yeto rl launch --node-inventory examples/dungeon/local.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
environment: dungeon.py:Dungeon
data: dungeons.csv
steps: 14
optimizer: {lr: 4.0e-5, schedule: linear, weight_decay: 0}
rollout:
  prompts_per_step: 8
  answers_per_prompt: 8
  max_turn_tokens: 6
  staleness: 0.125
validation: {hold_out: 64, every: 14}
