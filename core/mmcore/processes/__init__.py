"""The child processes: an engine and image workers, watched and replaced when they fail."""
