version: 1
model: example/target
method: mlp-speculator
draft: __WORKING_FOLDER__/results/mlp-speculator
