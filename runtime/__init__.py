"""What depends on this machine: its options, device, files and processes."""
