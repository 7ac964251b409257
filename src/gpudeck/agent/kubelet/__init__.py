"""`delivery: device-plugin`. It is imported only then, since gRPC is heavy."""
