"""The trunk for a GPU, as Triton kernels around cuDNN's 3x3 convolutions.

A step is bound by memory traffic, so each kernel does all that it can with a tensor while it has
it. Activations are NHWC, which makes one a matrix with a row for each pixel.
"""
