"""The default method, `auto`, and the parts that only it uses."""
