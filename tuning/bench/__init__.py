"""`outrider bench`: runs methods and other engines on the same workload, and compares their speed and quality."""
