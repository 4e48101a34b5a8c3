"""Sources, then one index, the sampler, and a decoder."""
