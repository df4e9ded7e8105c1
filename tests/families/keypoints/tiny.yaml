extends: ../../../configs/keypoints.yaml

model:
  keypoints: 4
  encoder_widths: [4, 4]
  decoder_widths: [4]
  output_pixels: [8, 8]

data:
  val_fraction: 0.05
  test_fraction: 0.05

train:
  steps: 40
  eval_every_steps: 20
