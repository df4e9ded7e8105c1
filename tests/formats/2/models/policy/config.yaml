family: policy
train:
  steps: 40
  epochs: null
  batch_size: 64
  micro_batches: 1
  max_batches_per_epoch: null
  drop_last: false
  eval_every_steps: 20
  eval_every_epochs: null
  checkpoint_every_steps: null
  figures_every_steps: null
  precision: fp32
  compile: false
  init_from: null
  changes: []
  init_parts: null
  log_every_steps: null
  capture: auto
  keep_every_steps: null
  keep_every_epochs: null
seed: 0
model:
  chunk_steps: 4
  history_steps: 2
  width: 32
  blocks: 1
  time_features: 16
  observation_widths: []
  activation: relu
  layer_norm: false
  target: actions
  denoising_steps: 20
  sampler:
    name: ddim
    steps: 5
  rollout:
    env: null
    episodes: 2
    max_steps: 12
    executed_steps: null
    success_reward: null
data:
  path: null
  cache: null
  loader_workers: 0
  prefetch_batches: 2
  val_fraction: 0.1
  test_fraction: 0.1
  normalize: false
  normalization_path: null
  max_trajectories: 10
optim:
  name: adamw
  lr: 0.005
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  momentum: 0.0
  weight_decay: 1.0e-06
  clip_norm: null
  schedule:
    name: cosine
    unit: steps
    warmup: 0
    period: null
    period_growth: 1.0
    gamma: 1.0
    floor_fraction: 0.1
    cooldown: null
    patience: 1
  clip_scope: model
ema:
  decay: 0.995
  warmup: true
  start_step: 0
  every_steps: 1
  on_cpu: false
  start_epoch: null
'nan':
  policy: rollback
  max_resets: 3
objective:
  metric: null
  mode: null
scaling:
  workers: 1
  cpus_per_worker: 1.0
  gpus_per_worker: null
  accelerator_type: null
  scale_batch: false
  scale_lr: false
  reduction: mean
  compression: null
  predivide: null
  wait_seconds: 1800.0
  reuse_workers: true
  trials_per_worker: auto
wandb:
  mode: null
  project: null
  entity: null
  tags: []
