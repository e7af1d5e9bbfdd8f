# @package _global_
# Figures 3 and 8: the same under severe corruptions.
defaults:
  - ols_clean

preset:
  name: ols_severe
  axes:
    corruptions:
      - corruption=gaussian_noise corruption.parameters=0.07
      - corruption=fog,pixelate corruption.severity=5
