# @package _global_
# One CIFAR-10 model for each self-supervised loss.
defaults:
  - common/train

preset:
  axes:
    models: ["data=cifar10 ssl=rotation,entropy,moco"]
