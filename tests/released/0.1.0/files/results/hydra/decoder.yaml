version: 1
model: example/target
method: hydra
draft: __WORKING_FOLDER__/results/hydra
