"""The PyTorch engine, for the GPUs that MXNet has no code for."""
