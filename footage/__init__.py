"""Folders and files to frames: finding, decoding, and the cache."""
