"""From folders and files to frames: finding the videos, decoding them, and caching the result."""
