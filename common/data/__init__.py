"""Images and labels. `formats` opens them as a `Dataset`, and `pipeline` makes batches of it."""
