"""Puts objects in memory back as they were, when the work that changed them is rolled back."""
