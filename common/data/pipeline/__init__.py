"""From a `Dataset` to pixels: the sampler, the reader of batches, then a decoder."""
