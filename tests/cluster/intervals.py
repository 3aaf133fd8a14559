"""Settings that several of these tests share."""

# For tests that mostly wait for a removal, and in which one live node is left, so that nobody can misjudge it.
EARLY_REMOVAL = {"batch_unreachable_after": 2, "batch_remove_after": 2}
