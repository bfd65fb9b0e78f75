"""`mmcore batch`: works through files or requests, and resumes from what it has written."""
