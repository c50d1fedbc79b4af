version: 1
model: example/target
method: eagle
draft: __WORKING_FOLDER__/results/eagle/head
