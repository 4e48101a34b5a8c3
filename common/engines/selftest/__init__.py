"""Proves each fast path on this machine before the clock starts."""
