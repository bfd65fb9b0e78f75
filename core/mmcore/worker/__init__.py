"""One device: runs the steps that the scheduler plans."""
