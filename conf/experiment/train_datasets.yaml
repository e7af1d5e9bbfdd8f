# @package _global_
# A model with the rotation loss for each data set of appendix D.2, and for CIFAR-10.
defaults:
  - common/train

preset:
  axes:
    models: ["data=cifar10,stl10,cinic10,eurosat ssl=rotation"]
