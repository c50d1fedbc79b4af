"""KV cache bookkeeping: slot allocation, the prefix cache and tenant isolation. The tensors belong to the back end."""
