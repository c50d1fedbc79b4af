version: 1
model: __WORKING_FOLDER__/models/target
method: auto
draft: __WORKING_FOLDER__/results/draft
