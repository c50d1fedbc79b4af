version: 1
model: __WORKING_FOLDER__/models/target
method: my-head
draft: __WORKING_FOLDER__/results/my-head/head
plugins:
- __WORKING_FOLDER__/plugins/my_head.py
