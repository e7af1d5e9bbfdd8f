# @package _global_
# Figures 2a and 6: six methods, three losses, two shifts. `source` is Base, and with a loss, OFU alone.
defaults:
  - common/ols

preset:
  name: ols_clean
  axes:
    methods:
      - trained_with=rotation method=source,${preset.six} ssl=none,rotation
      - trained_with=entropy method=source,${preset.six} ssl=none,entropy
      - trained_with=moco method=source,${preset.six} ssl=none,moco
      - trained_with=rotation,entropy,moco method=auto
  compare:
    - [ssl=none, ssl=rotation]
    - [ssl=none, ssl=entropy]
    - [ssl=none, ssl=moco]
