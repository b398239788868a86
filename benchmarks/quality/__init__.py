"""What `mhc study` doesn't run: fine-tuning, and trials of `pretrain`'s defaults. See docs/quality.md."""
