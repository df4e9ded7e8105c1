family: pdmp
train:
  steps: 6
  epochs: null
  batch_size: 64
  micro_batches: 1
  max_batches_per_epoch: null
  drop_last: false
  eval_every_steps: 6
  eval_every_epochs: null
  checkpoint_every_steps: null
  figures_every_steps: null
  precision: fp32
  compile: false
  init_from: null
  changes: []
seed: 0
model:
  process: rhmc
  horizon: 10.0
  refresh_rate: 1.0
  eval_samples: 200
  sampler:
    steps: 4
    count: 10000
  ratios:
    width: 64
    blocks: 4
    time_features: 32
  flow:
    transforms: 1
    layers: 1
    width: 8
    embedding_width: 8
  vae:
    enabled: false
    latents: 16
    width: 1280
data:
  path: null
  cache: null
  loader_workers: 0
  prefetch_batches: 2
  columns: null
  decimal: null
optim:
  name: adamw
  lr: 0.002
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  momentum: 0.0
  weight_decay: 0.01
  clip_norm: null
  schedule:
    name: constant
    unit: steps
    warmup: 0
    period: null
    period_growth: 1.0
    gamma: 1.0
    floor_fraction: 0.0
ema:
  decay: null
  warmup: true
  start_step: 0
  every_steps: 1
  on_cpu: false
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
wandb:
  mode: null
  project: null
  entity: null
  tags: []
