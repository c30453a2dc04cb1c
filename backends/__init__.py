"""The VLMs that can serve as the second stage: a model in this process, or one behind a URL."""
