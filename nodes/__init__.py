"""The server and the training site: FedAvg over gRPC."""
