"""Django sends post_migrate only for an app that has this module. Our tables have no models."""
