# @package _global_
# Figure 5: STL-10, CINIC-10 and EuroSAT.
defaults:
  - common/ols

preset:
  name: ols_datasets
  trained_by: train_datasets
  axes:
    data: ["dataset=stl10,cinic10,eurosat"]
    shifts: [shift=sinusoidal]
    methods: ["method=source,${preset.six} ssl=none,rotation", method=auto]
  compare:
    - [ssl=none, ssl=rotation]
