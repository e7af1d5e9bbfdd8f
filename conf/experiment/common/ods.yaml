# @package _global_
# What the experiments of the ODS slides share. NOTE, and ODS over it, use a model trained with IABN.
defaults:
  - adapt

trained_with: none
stream:
  steps: ${size.ods_steps}
corruption:
  root: ${oc.select:size.corrupted.${dataset},null}

preset:
  trained_by: train_ods
  note: trained_with=iabn method=note
  axes:
    stream: ["shift=open_world corruption=all"]
    gammas: ["shift.gamma=2,5,10"]
