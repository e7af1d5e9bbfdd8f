# @package _global_
defaults:
  - sweep

out: runs/${preset.name}-${size.name}
dataset: cifar10
trained_with: rotation
ckpt: ${models}/${dataset}-${trained_with}-0/model.ckpt

preset:
  program: adapt
  needs: python train.py experiment=${preset.trained_by} size=${size.name}
  axes:
    seeds: ["seed=0,1,2"]
