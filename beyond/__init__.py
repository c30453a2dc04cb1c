"""What FedGate adds to the paper, as plain functions on arrays."""
