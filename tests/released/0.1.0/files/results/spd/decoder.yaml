version: 1
model: example/target
method: spd
draft: __WORKING_FOLDER__/results/spd
