"""`batch://`: a Kombu transport for apps that have no broker."""
