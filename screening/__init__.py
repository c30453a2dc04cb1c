"""--role screen and fedgate.load. The paper has no screener, and only fedgate.py imports this."""
