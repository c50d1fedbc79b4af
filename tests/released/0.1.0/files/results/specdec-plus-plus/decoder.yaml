version: 1
model: example/target
method: specdec-plus-plus
draft: example/draft
options:
  predictor: __WORKING_FOLDER__/results/specdec-plus-plus
