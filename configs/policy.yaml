# A small diffusion policy that learns to swing up a pendulum on one CPU core.
family: policy

model:
  chunk_steps: 4
  # Two observations reveal velocities where the states hold only positions.
  history_steps: 2
  width: 96
  # Learns far faster than the published target, the noise, in a run this short.
  target: actions
  sampler: {name: ddim, steps: 5}
  rollout:
    episodes: 10

train:
  steps: 9900
  batch_size: 128
  eval_every_steps: 1100

optim:
  name: adamw
  lr: 5.0e-3
  weight_decay: 1.0e-6
  schedule: {name: cosine, warmup: 50, floor_fraction: 0.1}

ema:
  decay: 0.995
