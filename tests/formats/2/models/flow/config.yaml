family: flow
train:
  steps: 40
  epochs: null
  batch_size: 4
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
  width: 2
  global_blocks: 0
  enhancer_blocks: 0
  padding: replicate
  dropout: 0.0
  standardize: true
  scaling_constants: data
data:
  path: null
  cache: null
  loader_workers: 0
  prefetch_batches: 2
optim:
  name: adam
  lr: 0.03
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  momentum: 0.0
  weight_decay: 0.0
  clip_norm: null
  schedule:
    name: cosine
    unit: steps
    warmup: 0
    period: null
    period_growth: 1.0
    gamma: 1.0
    floor_fraction: 0.05
    cooldown: null
    patience: 1
  clip_scope: model
ema:
  decay: 0.95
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
