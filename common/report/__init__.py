"""A run's course, drawn on an HTML page or in TensorBoard."""
