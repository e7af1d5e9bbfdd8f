# @package _global_
# Table 4: ODS over Tent, CoTTA and NOTE.
defaults:
  - common/ods

preset:
  name: ods_generic
  axes:
    methods: ["method=tent,cotta ods=none,do", "${preset.note} ods=none,do", method=auto]
  compare:
    - [ods=none, ods=do]
