"""The kubelet's gRPC interfaces. `make generate` writes the modules from the .proto files."""
