"""Everything that changes something. Each action is a subclass of `action.Action`."""
