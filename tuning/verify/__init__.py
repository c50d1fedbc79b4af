"""`outrider verify` and `outrider check`: whether a method keeps the output, and whether its models fit."""
