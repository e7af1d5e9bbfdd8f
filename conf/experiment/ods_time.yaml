# @package _global_
# Statistics against distribution optimisation, with the time a batch. Run one job at a time.
defaults:
  - common/ods

preset:
  name: ods_time
  axes:
    gammas: [shift.gamma=10]
    methods: ["${preset.note} ods=none,so,do", method=auto]
  compare:
    - [ods=none, ods=so]
    - [ods=so, ods=do]
