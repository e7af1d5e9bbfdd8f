# @package _global_
# A preset is a sweep. Its jobs are the product of `preset.axes`, and each axis is a list of command lines.
defaults:
  - /size: paper

hydra:
  mode: MULTIRUN

models: runs/models/${size.name}
