# @package _global_
# Figures 11 and 12, and the same for rotation: how many batches to gather for an update.
defaults:
  - common/ols

preset:
  name: ols_tau
  axes:
    shifts: [shift=sinusoidal]
    corruptions: ${preset.clean_and_mild}
    methods:
      - trained_with=rotation method=${size.ablated} ssl=rotation tau=1,50,100
      - trained_with=moco method=${size.ablated} ssl=moco tau=1,50,100
      - trained_with=rotation,moco method=${size.ablated} ssl=none
      - trained_with=rotation,moco method=auto
  compare:
    - [tau=1, tau=50]
    - [tau=1, tau=100]
