"""What two or more scripts need, and the Python API."""
