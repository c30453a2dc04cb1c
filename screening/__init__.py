"""--role screen and fedgate.load, which apply a trained gate to new recordings. Not in the paper."""
