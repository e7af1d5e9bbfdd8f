# @package _global_
# For train.py: a pretrained backbone on a few hundred images. The head is fitted first, and then the whole
# network is trained briefly, at a rate that leaves its features intact.
defaults:
  - override /model: timm/resnet18.a1_in1k
  - override /ssl: none

batch_size: 32
model:
  pretrained: true
fit:
  probe: true
  freeze_norm: true
  optimiser: adamw
  lr: 5.0e-5
  weight_decay: 0.01
  warmup: 0.25
trainer:
  max_epochs: 2
  gradient_clip_val: 1.0
  log_every_n_steps: 10
