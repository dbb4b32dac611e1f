"""A stand-in for the kubelet: drives the real agent over gRPC and reports pods, but runs no process."""
