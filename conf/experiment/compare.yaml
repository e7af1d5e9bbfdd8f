# @package _global_
# Which method helps on a labelled sample, and by how much. A method that does not suit the model or the data
# is left out, with the reason. `method=a,b` compares others; the frozen model is always among them.
hydra:
  mode: MULTIRUN

out: runs/compare
score_source: false  # the frozen model has a run of its own

preset:
  program: adapt
  recommend: true
  axes:
    methods:
      - method=auto,tracker,flhftl,bn,lame,tent
      - method=tent ods=do
      - method=roid method.correction=add  # as published, its scores are no probabilities
