# @package _global_
# Figure 13 (appendix D.9): the gain from FTH to FLH-FTL, beside that from FLH-FTL to FLH-FTL with OFU.
defaults:
  - common/ols

preset:
  name: ols_gains
  trained_by: train_datasets
  axes:
    corruptions:
      - dataset=cifar10,stl10,cinic10,eurosat ${preset.clean}
      - dataset=cifar10 ${preset.mild.noise}
      - dataset=cifar10 ${preset.mild.fog}
      - dataset=cifar10 ${preset.mild.pixelate}
    methods: ["method=fth ssl=none", "method=flhftl ssl=none,rotation", method=auto]
  compare:
    - [method=fth ssl=none, method=flhftl ssl=none]
    - [method=flhftl ssl=none, method=flhftl ssl=rotation]
