version: 1
model: example/target
method: judge-decoding
draft: example/draft
options:
  predictor: __WORKING_FOLDER__/results/judge-decoding
