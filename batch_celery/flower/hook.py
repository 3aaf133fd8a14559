def install() -> None:
    """Filled in below."""
