# @package _global_
# Figures 2b and 7: the same under mild corruptions.
defaults:
  - ols_clean

preset:
  name: ols_mild
  axes:
    corruptions: ["${preset.mild.noise}", "${preset.mild.fog}", "${preset.mild.pixelate}"]
