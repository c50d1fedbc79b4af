version: 1
model: example/target
method: specbranch
draft: example/draft
options:
  predictor: __WORKING_FOLDER__/results/specbranch
