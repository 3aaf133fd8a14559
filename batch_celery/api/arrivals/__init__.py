"""`WaitForFile`: a step that waits until a file has arrived whole, and that knows what its job has loaded."""
