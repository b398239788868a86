"""`run_study`: tuned, paired comparisons of residual designs."""
