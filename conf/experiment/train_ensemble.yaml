# @package _global_
# The five models of the self-training study. They share one split.
defaults:
  - common/train

preset:
  axes:
    models: ["data=cifar10 ssl=rotation seed=0,1,2,3,4"]
