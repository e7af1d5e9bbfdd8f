# @package _global_
# NOTE followed by LAME, against ODS.
defaults:
  - common/ods

preset:
  name: ods_lame
  axes:
    methods: ["${preset.note} ods=none,do", trained_with=iabn method=note_lame ods=none, method=auto]
  compare:
    - [method=note ods=none, method=note_lame ods=none]
    - [method=note_lame ods=none, method=note ods=do]
