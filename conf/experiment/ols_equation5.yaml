# @package _global_
# Figures 4 and 9. Reweighted by the true marginal, A is the right side of Equation 5 and B the left.
defaults:
  - ols_clean

preset:
  name: ols_equation5
  axes:
    corruptions: ${preset.clean_and_mild}
    methods:
      - trained_with=rotation method=oracle ssl=none,rotation
      - trained_with=entropy method=oracle ssl=none,entropy
      - trained_with=moco method=oracle ssl=none,moco
      - trained_with=rotation,entropy,moco method=auto
