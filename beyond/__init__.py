"""What FedGate adds to the paper, as plain functions on arrays. The method calls each in one line."""
