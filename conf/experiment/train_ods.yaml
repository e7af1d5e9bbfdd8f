# @package _global_
# For each CIFAR, a plain model and one with NOTE's instance-aware BatchNorm.
defaults:
  - common/train

preset:
  axes:
    data: ["data=cifar10,cifar100 ssl=none"]
    models: ["model.iabn=false", "model.iabn=true trained_with=iabn"]
