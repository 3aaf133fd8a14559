"""What users write, and its compilation into a plan that can be stored as JSON."""
