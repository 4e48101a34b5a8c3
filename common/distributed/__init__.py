"""The ranks of a job, the hardware that each one has, and what ends a job that is broken."""
