"""The architectures that run natively, one file for each `model_type`.

To add one, subclass `Llama` or `Architecture` in a new file, and list the class in `models/registry.py`.
"""
