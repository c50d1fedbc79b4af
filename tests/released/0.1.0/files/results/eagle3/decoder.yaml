version: 1
model: __WORKING_FOLDER__/models/target
method: eagle3
draft: __WORKING_FOLDER__/results/eagle3/head
