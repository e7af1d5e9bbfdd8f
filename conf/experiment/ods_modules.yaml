# @package _global_
# The module ablation: neither, the tracker alone, then the tracker and the prediction optimiser.
defaults:
  - common/ods

preset:
  name: ods_modules
  axes:
    gammas: [shift.gamma=10]
    methods:
      - method=tent,cotta ods=none
      - method=tent,cotta ods=do ods.optimiser=false,true
      - ${preset.note} ods=none
      - ${preset.note} ods=do ods.optimiser=false,true
      - method=auto
  compare:
    - [ods=none, ods=do ods.optimiser=false]
    - [ods=do ods.optimiser=false, ods=do ods.optimiser=true]
