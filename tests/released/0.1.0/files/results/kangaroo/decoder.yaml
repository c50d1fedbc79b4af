version: 1
model: example/target
method: kangaroo
draft: __WORKING_FOLDER__/results/kangaroo
