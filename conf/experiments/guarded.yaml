# ALIVE with every guard of docs/method.md. It is not in the paper.
selfplay:
  constructor_reward: megatron_alive.rewards:spice
  repeat_penalty: 1
objective:
  divide_by_deviation: false
  drop_unsolved: true
  kl_cap: 10
