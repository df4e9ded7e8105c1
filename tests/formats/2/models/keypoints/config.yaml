family: keypoints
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
  architecture: keynet
  keypoints: 4
  encoder_widths:
  - 4
  - 4
  decoder_widths:
  - 4
  output_pixels:
  - 8
  - 8
  temperature: 1.0
  heatmap_std: 0.2
  learn_heatmap_std: true
  background_bias: true
  subtract_mean: true
  input_noise_std: 0.001
data:
  path: null
  cache: null
  loader_workers: 0
  prefetch_batches: 2
  val_fraction: 0.05
  test_fraction: 0.05
  max_memory_gb: 2.0
  max_side_pixels: null
  sites_path: null
optim:
  name: adam
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  momentum: 0.0
  weight_decay: 0.0
  clip_norm: null
  schedule:
    name: constant
    unit: steps
    warmup: 0
    period: null
    period_growth: 1.0
    gamma: 1.0
    floor_fraction: 0.0
    cooldown: null
    patience: 1
  clip_scope: model
ema:
  decay: 0.98
  warmup: true
  start_step: 0
  every_steps: 1
  on_cpu: false
  start_epoch: null
loss_weights:
  reconstruction: 1.0
  velocity: 0.1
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
